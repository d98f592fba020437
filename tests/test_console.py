from diffpolicy.utils.console import say


def test_text_from_a_file_cannot_command_the_terminal(capsys):
    say("clé \x1b[2J[red]\nnext")
    assert capsys.readouterr().out == "clé \\x1b[2J[red]\nnext\n"
