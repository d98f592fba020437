"""`advise`, on an arm that reaches for a block and comes back."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import diffpolicy
from diffpolicy.cli.main import main
from tests.data.writers import write_npz

CROWD = [(0.15 + 0.03 * (n % 4), 0.4 + 0.03 * (n // 4)) for n in range(12)]
RARE = 0.85, 0.5
STEPS = 40


def reach(block, seed, keys, **flags):
    """The arm starts a little differently each time, and covers more pixels than the block, under changing light."""
    random = np.random.default_rng(seed)
    home = random.normal((0.5, 0), 0.01)
    hand = home + np.sin(np.linspace(0, np.pi, STEPS))[:, None] * (np.array(block) - home)
    frame = np.full((48, 64, 3), 120.0)
    frame[:12, (left := 20 + random.integers(3)) : left + 24] = 220, 200, 20
    frame[(y := round(44 * block[1])) : y + 4, (x := round(60 * block[0])) : x + 4] = 200, 20, 20
    frames = np.tile((frame * random.uniform(0.7, 1.1)).astype(np.uint8), (STEPS, 1, 1, 1))
    observed = {"hand": hand, "block": np.tile(block, (STEPS, 1)), "camera": frames}
    marks = {name: np.broadcast_to(flag, STEPS) for name, flag in flags.items()}
    return {key: observed[key] for key in keys} | {"action": np.vstack([hand[1:], hand[-1:]])} | marks


def demonstrations(keys):
    write_npz(Path("demos"), [reach(block, seed, keys) for seed, block in enumerate([*CROWD, RARE])])
    return "demos"


@pytest.mark.parametrize("keys", [("hand", "block"), ("camera",)])
def test_the_rare_start_comes_first_until_trials_fail_elsewhere(keys, capsys):
    starts = diffpolicy.advise(demonstrations(keys), count=5)["starts"]
    assert starts[0]["episode"] == len(CROWD) and starts[0]["demonstrations"] > 1
    assert sum(start["demonstrations"] for start in starts) == 5

    outcomes = [(CROWD[0], True), (RARE, True), ((0.5, 0.9), False), (CROWD[5], True)]
    write_npz(Path("trials"), [reach(block, 20 + n, keys, success=ok) for n, (block, ok) in enumerate(outcomes)])
    assert main(["advise", "demos", "--trials", "trials", "--count", "2"]) == 0
    assert "1. Record 2 from the start of failed trial 2" in capsys.readouterr().out
    assert np.asarray(Image.open("record_next.png").convert("L")).std() > 10
    assert diffpolicy.advise("demos", "trials", successes=[0, 2, 3])["starts"][0]["episode"] == 1


def test_a_failure_is_placed_where_a_person_took_over_or_the_arm_left_the_demonstrated_paths():
    keys = "hand", "block"
    helped = reach(CROWD[1], 20, keys, success=True, intervention=np.arange(STEPS) >= 3)
    lost = [reach(CROWD[n], n, keys, success=False, intervention=False) for n in (2, 3)]
    for trial in lost:
        trial["hand"][20:] = trial["action"][20:] = trial["hand"][20] + np.linspace(0, 0.3, 20)[:, None] * (0, 1)
    write_npz(Path("trials"), [helped, *lost])
    worst, second, *_ = diffpolicy.advise(demonstrations(keys), "trials")["phases"]
    assert (worst["failures"], worst["from"]) == (2, 0.4) and 20 < worst["step"] < 30
    assert (second["failures"], second["from"], second["episode"], second["step"]) == (1, 0, 0, 3)


def test_what_cannot_be_advised_on_is_refused(refused):
    demos = demonstrations(("hand", "block"))
    assert "--successes" in refused("advise", demos, "--trials", demos)
    assert "--count" in refused("advise", demos, "--count", 0)
    write_npz(Path("alike"), [reach(RARE, 0, ("hand", "block"))] * 3)
    assert "start alike" in refused("advise", "alike")
