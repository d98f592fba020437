from pathlib import Path

import numpy as np
import pytest

from diffpolicy import UserError
from diffpolicy.data.columns import Column, ColumnSource, Episode, array_column
from diffpolicy.data.formats import open_source
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Cause
from diffpolicy.data.selection import choose_obs_keys
from tests.data.writers import make_episodes, write_npz


def source_of(*lengths):
    """From each episode's number of actions and of states."""
    episodes = [
        Episode(str(number), {"action": array_column(np.ones(actions)), "state": array_column(np.zeros(states))})
        for number, (actions, states) in enumerate(lengths)
    ]
    return ColumnSource(Path("d"), "test", episodes, unread={})


def test_each_figure_is_given_with_its_own_episode():
    source = source_of((10, 5), (20, 99))
    (problem,) = source.problems
    assert problem.cause is Cause.LENGTH
    with pytest.raises(UserError) as refusal:
        choose_obs_keys(source, ["state"], ["action"])
    for message in (str(problem), str(refusal.value)):
        assert "Episode 0: It has 5 rows for 10 actions" in message
        assert "Episode 1: It has 99 rows for 20 actions" in message


def test_warnings_keep_their_figures_too():
    (problem,) = source_of((10, 11), (20, 21)).problems
    assert "Episode 1: It has 21 rows for 20 actions" in str(problem)


def test_many_episodes_with_one_cause_make_one_short_problem():
    (problem,) = source_of(*((10, 20 + number) for number in range(500))).problems
    assert len(str(problem)) < 400


def test_different_causes_are_reported_apart(tmp_path):
    folder = write_npz(tmp_path / "d", make_episodes([3] * 4))
    for number, content in enumerate(["words", "version https://git-lfs", "other words"]):
        (folder / f"episode_{number}.npz").write_text(content)
    damaged, pointer = open_source(folder).problems
    assert (damaged.cause, pointer.cause) == (Cause.DAMAGED, Cause.LFS_POINTER)
    assert str(damaged).startswith("Leaving out episodes 0, 2.")


def test_a_plugin_may_give_its_reasons_as_plain_strings():
    action = Column(KeyInfo((), np.dtype(float)), 3, lambda start, stop: np.ones(stop - start))
    episodes = [Episode("a", {"action": action, "state": "No sensor."}), Episode("b", {"action": "No arm."})]
    source = ColumnSource(Path("d"), "test", episodes, unread={"c": "No file."})
    assert list(map(str, source.problems)) == [
        "Leaving out episodes c, b. Episode c: No file. Episode b: No arm.",
        "Cannot use 'state' in episode a. No sensor. Training goes on without it.",
    ]
    with pytest.raises(UserError, match="'state' of episode a: No sensor"):
        source.read("state", 0, 0, 1)
