import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.inspection import page
from diffpolicy.inspection.report import make_report
from tests.inspection.sources import recording


def blind(count=8):
    return [{"action": episode["action"], "state": episode["state"]} for episode in recording(count)]


def column(report, name):
    return [row[name] for row in report["episode_table"]]


def test_rough_unusual_and_idle_episodes_stand_out_and_are_kept():
    episodes = blind()
    episodes[1]["action"] = episodes[1]["action"] + np.random.default_rng(0).normal(scale=0.02, size=(120, 2))
    episodes[2] = {key: values[::-1] * [1, -0.3] for key, values in episodes[2].items()}
    episodes[3] = {key: values[np.r_[[0] * 80, :60, [60] * 40, 60:120]] for key, values in episodes[3].items()}
    report = diffpolicy.inspect(episodes)
    assert [n for n, ratio in enumerate(column(report, "roughness")) if ratio > 2] == [1]
    assert np.argmax(column(report, "unusual")) == 2 and column(report, "unusual")[2] > 3
    assert column(report, "idle") == pytest.approx([0, 0, 0, 0.5, 0, 0, 0, 0], abs=0.02)
    assert report["exclude"] == [] and any("Training shortens the waits" in problem for problem in report["problems"])


def test_measures_do_not_depend_on_units():
    rescaled = [{key: values * [1000, 0.01] + 7 for key, values in episode.items()} for episode in blind()]
    assert diffpolicy.inspect(rescaled)["episode_table"] == diffpolicy.inspect(blind())["episode_table"]


def test_a_second_task_is_not_unusual():
    episodes = blind(12)
    episodes[:4] = [{key: -values for key, values in episode.items()} for episode in episodes[:4]]
    assert max(column(diffpolicy.inspect(episodes), "unusual")) < 3


def test_failed_recordings_are_excluded():
    episodes = blind()
    episodes[1] = {key: values[:4] for key, values in episodes[1].items()}
    episodes[3] = {key: values[[0] * 120] for key, values in episodes[3].items()}
    episodes[4]["state"] = episodes[4]["state"][[0] * 120]
    report = diffpolicy.inspect(episodes)
    assert column(report, "faults")[:5] == [[], ["cut off"], [], ["never moves"], ["state stuck"]]
    assert report["exclude"] == [1, 3, 4]


def test_an_angle_that_wraps_is_neither_rough_nor_a_fault():
    episodes = blind()
    for n, episode in enumerate(episodes):
        angle = (np.linspace(0, 4, 122) + 0.7 * n) % (2 * np.pi)
        episode |= {"action": np.c_[episode["action"], angle[2:]], "state": np.c_[episode["state"], angle[:-2]]}
    report = diffpolicy.inspect(episodes)
    assert max(column(report, "roughness")) < 1.2 and not any(column(report, "faults"))


def test_actions_are_paired_with_the_state_in_another_order_and_unit():
    episodes = blind()
    for episode in episodes:
        time = np.arange(122) / 10
        targets = np.c_[np.sin(time), np.sin(2.7 * time)] * episode["action"].max()
        episode |= {"action": np.c_[targets[2:], np.ones(120)], "state": targets[:-2, ::-1] / 2}
    rows = [(row["kind"], row["state"], row["lag"], row["gain"]) for row in diffpolicy.inspect(episodes)["actions"]]
    gain = pytest.approx(2, rel=0.02)  # it is fitted, and not rounded
    assert rows == [("position", "state[1]", 2, gain), ("position", "state[0]", 2, gain), ("constant", *[None] * 3)]


@pytest.mark.parametrize("count", [8, 31])
def test_the_terminal_lists_a_small_set_whole_and_says_when_it_selects(count, capsys, tmp_path):
    episodes = [each | {"action": each["action"] + 1e-7 * n} for n, each in enumerate(blind(1) * count)]
    episodes[5] = episodes[5] | {"state": np.full((120, 2), np.nan)}
    for n, episode in enumerate(episodes):
        np.savez(tmp_path / f"episode_{n}.npz", **episode)
    assert main(["inspect", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    rows = output.partition("Unusual  Faults\n")[2].partition("\nRoughness")[0].splitlines()
    assert len(rows) == (8 if count == 8 else 1) and "excluded: state not finite" in rows[5 if count == 8 else 0]
    assert ("1 of the 31 episodes had a fault" in output) == (count == 31)
    assert "2 frames from action to state" in output


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 3, 25]), min_size=1, max_size=4),
    scale=st.sampled_from([0, 1, 1e30, np.nan]),
    keys=st.sets(st.sampled_from(["state", "camera"])),
    shape=st.sampled_from([(), (2,)]),
)
def test_any_small_dataset_gives_strict_json_and_a_page(lengths, scale, keys, shape):
    random, episodes = np.random.default_rng(0), []
    for length in lengths:
        observed = {"state": scale * random.random((length, *shape)), "camera": np.full((length, 6, 6, 3), 99, "u1")}
        episodes.append({"action": random.integers(2, size=(length, *shape))} | {key: observed[key] for key in keys})
    report = make_report(episodes, all_episodes=True)
    assert column(json.loads(json.dumps(report.as_json(), allow_nan=False)), "frames") == lengths
    assert page.render(report).count('class="measure') == 4 * len(lengths)
