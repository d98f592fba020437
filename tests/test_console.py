import subprocess
import sys
from pathlib import Path

from diffpolicy.cli.output import say


def test_text_from_a_file_cannot_command_the_terminal(capsys):
    say("clé \x1b[2J[red]\nnext")
    assert capsys.readouterr().out == "clé \\x1b[2J[red]\nnext\n"


def run_program(setup):
    program = f"""
import logging
{setup}
from diffpolicy.utils.console import log
from diffpolicy_client.alerts import Alert, AlertLog
log.info("50% of \\x1b")
AlertLog().report([Alert("rate", "", "too slow")])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def test_messages_and_alerts_are_shown_once_with_no_set_up():
    assert run_program("") == "50% of \\x1b\nAlert: too slow\n"


def test_logging_silences_or_redirects_them():
    assert run_program("logging.getLogger('diffpolicy').setLevel('WARNING')") == "Alert: too slow\n"
    assert run_program("logging.basicConfig(filename='log', format='%(message)s')") == ""
    assert Path("log").read_text() == "50% of \\x1b\nAlert: too slow\n"
