"""Units, orders and rates that do not belong together, and normalisation that makes much of nothing."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.cli.main import main
from tests.faults.arm import JOINTS, SMALL, STATE, arm, one_with, refusal, train, warnings, write_arm
from tests.helpers import make_trainer, newest_checkpoint

RADIANS = math.pi / 180
RELATIVE = f"+transforms.relative={{name:relative_actions,anchor:{STATE}}}"


def with_column(episodes, column, keys=("state",)):
    """`column(number, episode)` gives the values to append."""
    added = [column(number, episode) for number, episode in enumerate(episodes)]
    return [e | {k: np.column_stack([e[k], new]) for k in keys} for e, new in zip(episodes, added, strict=True)]


def effect_of(change, episodes, run="run", columns=slice(None)):
    """Of a change in the last state column, on the actions."""
    policy, state = diffpolicy.load(run), episodes[0]["state"][None, 10:12]
    changed = state + change * np.eye(state.shape[-1])[-1]
    before, after = (policy.predict({STATE: values}, seed=0) for values in (state, changed))
    return np.abs(after - before)[..., columns].max()


def noise(number, episode):
    return np.random.default_rng(100 + number).normal(size=len(episode["action"]))


@pytest.mark.parametrize(("unit", "keys"), [(1, ("state",)), (652, ("state",)), (1, ("state", "action"))])
def test_a_parked_joint_that_is_one_tick_off_has_no_effect(tmp_path, unit, keys):
    episodes = with_column(arm(scale=RADIANS * unit), lambda *episode: unit * (0.5 + 1e-5 * noise(*episode)), keys)
    train(write_arm(tmp_path / "d", episodes, names=None))
    assert effect_of(0.0015 * unit, episodes, columns=slice(6)) == 0
    assert effect_of(0.0015 * unit, episodes) <= 0.0015 * unit  # a command of its own sets off from where it is


def test_nor_has_one_that_never_moved_at_all(tmp_path):
    episodes = with_column(arm(), lambda number, episode: np.full(60, 2048.0))
    train(write_arm(tmp_path / "d", episodes, names=None))
    assert effect_of(1, episodes) == 0


SIGNALS = {
    "small steps": lambda number, episode: 10_000 + np.arange(60) // 20,
    "small random steps": lambda number, episode: 10_000 + np.random.default_rng(number).integers(3, size=60),
    "a goal": lambda number, episode: np.full(60, 10_000.0 + number),
    "a noisy goal": lambda number, episode: number + 0.1 * noise(number, episode),
    "a cue that the action follows": noise,
}


@pytest.mark.parametrize("signal", SIGNALS)
def test_a_column_whose_small_spread_is_signal_still_counts(tmp_path, capsys, signal):
    episodes = with_column(arm(), SIGNALS[signal])
    for episode in episodes if "cue" in signal else ():
        episode["action"] = episode["action"] + 3 * episode["state"][:, -1:]
    train(write_arm(tmp_path / "d", episodes, names=None))
    assert effect_of(1, episodes) > 0
    assert not warnings(capsys)


def test_a_recording_in_very_small_units_is_not_taken_for_constant(tmp_path):
    episodes = arm(scale=1e-9)
    train(write_arm(tmp_path / "d", episodes))
    assert effect_of(1e-8, episodes) > 0


def test_an_ignored_column_counts_once_fine_tuning_moves_it(tmp_path):
    train(write_arm(tmp_path / "a", with_column(arm(), noise), names=None))
    episodes = with_column(arm(seed=1), lambda number, episode: np.linspace(-1, 1, 60))
    train(write_arm(tmp_path / "b", episodes, names=None), "init_from=run", name="tuned")
    assert effect_of(1, episodes) == 0 < effect_of(1, episodes, "tuned")


@pytest.mark.parametrize(("scale", "units"), [(RADIANS, "radians instead of degrees"), (1000, "millimetres")])
def test_datasets_in_different_units_stop_the_run_unless_it_is_told_to_go_on(tmp_path, capsys, scale, units):
    other = write_arm(tmp_path / "b", arm(seed=1, scale=scale))
    assert units in refusal(write_arm(tmp_path / "a", arm()), f"data.more_paths=[{other}]")
    train("a", f"data.more_paths=[{other}]", "data.screen=false")
    found = warnings(capsys)
    assert len(found) == 2
    assert all(one_with(found, f"'{key}'", "pan, lift", units) for key in (STATE, "action"))


def test_a_lone_gripper_in_other_units_is_named(tmp_path):
    other = write_arm(tmp_path / "b", arm(seed=1, scale=np.array([1, 1, 1, 1, 1, 0.01])))
    message = refusal(write_arm(tmp_path / "a", arm()), f"data.more_paths=[{other}]")
    assert one_with([message], "'action'", ": gripper: about 100 times smaller")


def test_another_day_with_an_arm_parked_raises_nothing(tmp_path, capsys):
    episodes = arm(seed=1, scale=np.array([0.5, 1, 1.5, 0, 0, 0]))
    for number, episode in enumerate(episodes):
        episode["state"] = episode["state"] + 0.05 * noise(number, episode)[:, None]
    train(write_arm(tmp_path / "a", arm()), f"data.more_paths=[{write_arm(tmp_path / 'b', episodes)}]")
    assert not warnings(capsys)


def test_episodes_in_other_units_or_at_another_rate_or_with_a_wild_value_are_named(tmp_path, capsys):
    episodes = arm() + arm(2, seed=1, scale=RADIANS)
    episodes[1]["times"], episodes[2]["state"][30, 2] = np.arange(60) / 15, 1e9
    path = write_arm(tmp_path / "d", episodes)
    assert one_with([refusal(path)], "'action' in episodes 6, 7", "radians instead of degrees", "6, 7 to data.exclude")
    assert one_with([refusal(path, "data.exclude=[6,7]")], "episode 2", "elbow leaps to 1000000000")
    capsys.readouterr()
    assert len(make_trainer(path, *SMALL, "data.exclude=[2,6,7]", "data.val_fraction=0").windows.episodes) == 4
    assert one_with(warnings(capsys), "episode 1 runs at 15 Hz")


@pytest.fixture
def in_degrees(tmp_path_factory):
    """Trained once, but within a test, where no plots are drawn."""
    if not (folder := tmp_path_factory.getbasetemp() / "degrees").exists():
        train(write_arm(folder / "d", arm()), name=folder / "run")
    return folder / "run"


def test_a_fine_tune_on_like_data_raises_nothing(in_degrees, tmp_path, capsys):
    train(write_arm(tmp_path / "d", arm(seed=1)), f"init_from={in_degrees}")
    assert not warnings(capsys)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_degrees_policy_fine_tuned_on_radians_is_told_so(in_degrees, tmp_path, capsys, is_older):
    policy = newest_checkpoint(in_degrees) / "policy"
    if is_older:  # from before there were automatic transforms
        train(in_degrees.parent / "d", "transforms=null", name="older")
        policy = newest_checkpoint(tmp_path / "older") / "policy"
        config = json.loads((policy / "config.json").read_text())
        Path("model.safetensors").write_bytes((policy / "model.safetensors").read_bytes())
        Path("config.json").write_text(json.dumps({k: v for k, v in config.items() if "columns" not in k}))
    path = write_arm(tmp_path / "d", arm(seed=1, scale=RADIANS))
    if is_older:  # it has no ranges, and its normaliser is weaker evidence
        train(path, f"init_from={tmp_path}")
    found = warnings(capsys) if is_older else [refusal(path, f"init_from={policy}")]
    assert one_with(
        found,
        STATE if not is_older else "action",
        "column 0" if is_older else "pan, lift",
        "radians instead of degrees",
    )


def test_a_fine_tune_reorders_named_joints_and_resumes_and_is_scored_so(in_degrees, tmp_path, capsys):
    episodes = arm(seed=1)
    reverse = [{key: values[:, ::-1] for key, values in episode.items()} for episode in episodes]
    train(write_arm(tmp_path / "a", episodes), f"init_from={in_degrees}", name="same")
    train(write_arm(tmp_path / "b", reverse, JOINTS[::-1]), f"init_from={in_degrees}", "train.stop_at=1")
    assert one_with(warnings(capsys), "'action'", "reordered by name")
    assert main(["train", "resume=run"]) == 0
    torch.testing.assert_close(diffpolicy.load("run").state_dict(), diffpolicy.load("same").state_dict())
    assert diffpolicy.evaluate("run")["action_error"] == diffpolicy.evaluate("same")["action_error"]


def test_a_fine_tune_on_partly_other_joints_stops(in_degrees, tmp_path):
    message = refusal(write_arm(tmp_path / "d", arm(seed=1), [*JOINTS[1:], "rail"]), f"init_from={in_degrees}")
    assert one_with([message], "by position", "lift for pan")


def test_a_fine_tune_at_another_rate_stops_and_the_advice_ends_that(in_degrees, tmp_path, capsys):
    path = write_arm(tmp_path / "d", [e | {"action": e["action"] + 0.01} for e in arm(seed=1)], fps=60)
    assert one_with([refusal(path, f"init_from={in_degrees}")], "30 Hz", "60 Hz", "data.stride 2 times")
    train(path, f"init_from={in_degrees}", "data.stride=2", name="matched")
    assert not warnings(capsys)


@pytest.mark.parametrize(("turn", "swings"), [(360, True), (math.tau, True), (360, False)])
def test_relative_actions_take_a_wrist_the_short_way_round(tmp_path, turn, swings):
    episodes = arm(scale=turn / 360)
    for number, episode in enumerate(episodes):
        time = np.arange(62) / 30 + number / 17
        wrist = (180 + (20 * np.sin(3 * time) if swings else 20 * (time - 1))) * turn / 360
        wrist = (wrist + turn / 2) % turn - turn / 2
        episode["state"], episode["action"] = episode["state"].copy(), episode["action"].copy()
        episode["state"][:, 4], episode["action"][:, 4] = wrist[:-2], wrist[2:]
    path = write_arm(tmp_path / "d", episodes)
    train(path, RELATIVE, "train.stop_at=1", "resume=run")
    train(path, RELATIVE, "resume=run")
    policy, state = diffpolicy.load("run"), episodes[0]["state"]
    wrist = policy.predict({STATE: np.stack([state[:-1], state[1:]], axis=1)}, seed=0)[..., 4]
    offsets = (wrist - state[1:, None, 4] + turn / 2) % turn - turn / 2
    assert policy.action_normalizer.spread[..., 4].max() < turn / 12
    assert np.abs(offsets).max() < turn / 6
    assert np.abs(wrist).max() < 0.505 * turn


def test_a_state_that_the_action_copies_is_kept_with_a_warning(tmp_path, capsys):
    train(write_arm(tmp_path / "d", [episode | {"action": episode["state"]} for episode in arm()]))
    assert one_with(warnings(capsys), STATE, "first action", "repeats")
    assert list(diffpolicy.load("run").spec.vectors) == [STATE]


def test_one_setting_leaves_out_sixty_still_frames(tmp_path):
    episodes = [{key: np.vstack([e["state"][[0] * 60], values]) for key, values in e.items()} for e in arm()]
    path = write_arm(tmp_path / "d", episodes)
    windows = make_trainer(path, *SMALL, "data.trim_idle=true", "data.val_fraction=0").windows
    assert all(55 <= count <= 66 for count in windows.counts)
    assert (windows.batch(torch.arange(len(windows))).actions.std(1).amax(1) > 0).all()
