from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from diffpolicy.policy.io.model_card import add_result, write_card
from diffpolicy.policy.io.storage import save_policy
from tests.policies import tiny_policy

CONDITIONS, MEASURES = {"simulator": "pusht", "seeds": "0 to 9"}, {"score": "0.912", "success": None}
ROW = "| simulator pusht; seeds 0 to 9 | score 0.912 |"


@pytest.fixture(scope="module")
def policy():
    return tiny_policy(cameras={"wrist.rgb": [8, 8, 3]})


@pytest.fixture
def card(policy, tmp_path):
    facts = {"Dataset": Path("/home/me/pick.zarr"), "From": ["/home/me/a.ckpt", "C:\\home\\b.ckpt"], "Episodes": 20}
    save_policy(policy, tmp_path / "policy", facts)
    return tmp_path / "policy/README.md"


def test_a_card_has_the_hubs_front_matter_the_keys_and_the_data_but_no_folders(card):
    parsed = ModelCard.load(card)
    assert (parsed.data.library_name, parsed.data.pipeline_tag) == ("diffpolicy", "robotics")
    for text in ("| `wrist.rgb` | `(8, 8, 3)` | uint8", "`joints`", "Dataset: pick.zarr", "b.ckpt", "Episodes: 20"):
        assert text in parsed.text
    assert "home" not in parsed.text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_results_only_add_rows_to_what_the_owner_wrote(policy, card, newline):
    add_result(card.parent, policy, CONDITIONS, MEASURES)
    edited = card.read_text().replace("# Diffusion Policy", "# Mój robot") + "| by hand | 9 of 10 |\n\nThanks."
    card.write_bytes(edited.replace("\n", newline).encode())
    add_result(card.parent, policy, CONDITIONS, MEASURES)
    add_result(card.parent, policy, {"seeds": "10 to 19"}, {"score": 1})
    expected = edited.replace("10 |\n", "10 |\n| seeds 10 to 19 | score 1 |\n")
    assert card.read_bytes() == expected.replace("\n", newline).encode()
    assert expected.count(ROW) == 1


def test_an_older_policy_gets_a_card_with_its_first_result(policy, card):
    card.unlink()
    add_result(card.parent, policy, CONDITIONS, MEASURES)
    assert "`joints`" in card.read_text()
    assert card.read_text().endswith(f"{ROW}\n")


def test_a_card_in_another_encoding_is_left_alone(policy, card, capsys):
    card.write_text("Mine", encoding="utf-16")
    add_result(card.parent, policy, CONDITIONS, MEASURES)
    assert card.read_text(encoding="utf-16") == "Mine"
    assert "UTF-8" in capsys.readouterr().out


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("ab1_*`|\\<>[]()!&#;:/~$-=. é", max_size=12))
@example("<script>alert(1)</script> ![](x) | `a` __b__ &amp; http://x.y")
def test_users_text_stays_text(tmp_path_factory, middle):
    text, folder = f"xx{middle}x", tmp_path_factory.mktemp("card")  # x:/x would be a path, and be cut short
    policy = tiny_policy(vectors={text: [1]})
    write_card(folder, policy, {"Task": text})
    add_result(folder, policy, {"task": text}, {"score": 1})
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse((folder / "README.md").read_text())
    alone = [token.children[0] for token in tokens if token.children and len(token.children) == 1]
    shown = {token.content for token in alone if token.type in ("text", "code_inline")}
    assert {text, f"Task: {text}", f"task {text}"} <= shown


def test_a_line_break_cannot_start_a_heading(policy, tmp_path):
    write_card(tmp_path, policy, {"Task": "a\n\nb\r===\u2028c"})
    assert "- Task: a  b === c\n" in (tmp_path / "README.md").read_text()
