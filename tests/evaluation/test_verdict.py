"""A toy arm reaches for a goal and grips. Each planted fault must be named, and a sound policy must have none."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.data.io.zarr_source import write_replay_buffer
from diffpolicy.evaluation.statistics import ratio_of_means, student_mean
from tests.behaviour.plants import drive, ease, episode
from tests.helpers import TINY

QUICK = ["train.steps=120", "train.batch_size=64", "optimizer.warmup_steps=10", "eval.every=0", "device=cpu"]
HOME, COUNT, HELD_OUT = [0.2, 0.1, 1.0], 24, [0, 1, 2, 3]


def reaches(seed=0):
    random, episodes = np.random.default_rng(seed), []
    for goal in random.uniform(0.4, 1.4, (COUNT, 2)):
        shut = [*goal, 0]
        moves = [ease(HOME, [*goal, 1], 14), ease([*goal, 1], shut, 3), ease(shut, [0.2, 0.1, 0], 14)]
        episodes.append(episode(np.vstack(moves), HOME, goal=goal))
    return episodes


def filmed(episodes):
    """A bright square stands for the goal."""
    for each in episodes:
        frames, (row, column) = np.zeros((len(each["action"]), 16, 16, 3), np.uint8), (12 * (each["goal"][0] - 0.4))
        frames[:, round(row) : round(row) + 4, round(column) : round(column) + 4] = 255
        yield {"state": each["state"], "action": each["action"], "camera": frames}


def misfiled(episodes, key):
    return [own | {key: other[key]} for own, other in zip(episodes, episodes[1:] + episodes[:1], strict=True)]


def train(folder, episodes, *settings):
    write_replay_buffer(folder / "data.zarr", episodes, {"fps": 15})
    given = [f"data.path={folder / 'data.zarr'}", f"run_dir={folder / 'run'}", f"data.val_episodes={HELD_OUT}"]
    assert main(["train", *given, *QUICK, *settings]) == 0
    return folder / "run"


def report_of(run):
    return json.loads(max(run.glob("offline/*/offline.json")).read_text())


def names(report):
    return [each["name"] for each in report["findings"]]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sound"), reaches(), "checkpoint.every=10", "checkpoint.keep_last=12")


def test_a_policy_that_succeeds_has_no_finding_and_is_still_not_called_ready(sound, capsys):
    agent = diffpolicy.load(sound).agent(seed=0)
    for goal in np.random.default_rng(1).uniform(0.5, 1.3, (10, 2)):
        _, states = drive(agent, HOME, 30, lambda step, state, goal=goal: {"goal": goal})
        assert np.abs(states[(states[:, 2] < 0.5).argmax(), :2] - goal).max() < 0.1
    report = diffpolicy.evaluate(sound, {"eval.latency": 2})
    assert (report["ready"], report["findings"], report["by_task"]) == (False, [], {})
    assert all(each["low"] < each["mean"] < each["high"] for each in report["by_phase"].values())
    printed = capsys.readouterr().out
    assert "No fault was found" in printed
    assert "Only rollouts in a simulator read eval.latency" in printed


def test_episodes_that_it_trained_on_prove_nothing(sound):
    assert names(diffpolicy.evaluate(sound, {"data.episodes": 8})) == ["unproven"]


def test_an_undertrained_policy_is_refused_and_the_remedy_works(tmp_path, capsys):
    assert names(report_of(run := train(tmp_path, reaches(), "train.steps=10")))[0] == "undertrained"
    printed = capsys.readouterr().out
    assert "Not ready for the robot: undertrained" in printed
    assert "Serve it" not in printed
    assert shlex.split(printed.partition("Train for longer:\n")[2].splitlines()[0])[-2] == f"resume={run}"
    assert main(["train", f"resume={run}", "train.steps=120"]) == 0
    assert "Serve it" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "name", "expected"),
    [
        ({"robot.2.max_step": 0.01}, "late_gripper", 0.04),
        ({"robot.2.low": 0.5}, "shallow_gripper", 0.5),
        ({"robot.0.high": 0.25, "robot.1.high": 0.15}, "stalls", 1),
    ],
)
def test_a_fault_of_execution_is_named_with_an_interval(sound, settings, name, expected):
    report = diffpolicy.evaluate(sound, settings)
    (estimate,) = [each["estimate"] for each in report["findings"] if each["name"] == name]
    assert estimate["low"] <= estimate["mean"] <= estimate["high"]
    assert estimate["mean"] == pytest.approx(expected, abs=0.1)


def test_two_demonstrations_are_too_few(tmp_path):
    assert names(report_of(train(tmp_path, reaches(), "data.max_train_episodes=2")))[0] == "few_demonstrations"


def test_other_episodes_video_is_no_better_than_the_joints_alone(tmp_path):
    episodes, settings = list(filmed(reaches())), ["train.batch_size=32", "train.noise_draws=1"]
    own, other = (
        report_of(train(tmp_path / name, data, *settings))
        for name, data in {"own": episodes, "other": misfiled(episodes, "camera")}.items()
    )
    assert "blind" not in names(own)
    assert (
        "no better with camera than from its joints alone" in other["findings"][names(other).index("blind")]["evidence"]
    )


def test_a_task_that_fails_is_told_from_one_that_works(sound):
    good, bad = reaches(1)[:4], misfiled(reaches(2)[:4], "goal")
    episodes = [each | {"task": task} for task, own in {"fetch": good, "$x^\x1b": bad}.items() for each in own]
    report = diffpolicy.evaluate(sound, data=episodes)
    assert "Not ready" in report["verdict"]
    assert names(report["by_task"]["fetch"]) == []
    assert "blind" in names(report["by_task"]["$x^\x1b"])
    assert report["by_task"]["fetch"]["high"] < report["by_task"]["$x^\x1b"]["mean"]


@pytest.mark.plots
def test_compare_gives_paired_differences_with_an_interval(sound, capsys):
    early = sound / "checkpoints/step_00000010"
    assert main(["eval", f"checkpoint={sound}", f"compare={early}", "output_dir=out"]) == 0
    files = ("comparison.json", "offline.json", "compared/offline.json")
    found, first, second = (json.loads(Path("out", name).read_text()) for name in files)
    differences = [first["by_episode"][label] - error for label, error in second["by_episode"].items()]
    estimate = found["action_error"]["estimate"]
    assert estimate["low"] < estimate["mean"] == pytest.approx(np.mean(differences))
    assert estimate["high"] < 0
    assert "the first errs less" in capsys.readouterr().out
    assert Path("out/comparison.png").read_bytes().startswith(b"\x89PNG")


def test_compare_takes_only_what_both_held_out_whatever_they_observe(sound, refused):
    data = [f"data.path={sound.parent / 'data.zarr'}", "data.val_episodes=[2,3,4]", "data.obs_keys=[state]"]
    assert main(["train", *data, "run_dir=overlapping", "policy.n_action_steps=2", *TINY]) == 0
    diffpolicy.evaluate(sound, {"compare": "overlapping", "output_dir": "out"})
    found = json.loads(Path("out/comparison.json").read_text())
    assert (list(found["by_episode"]), found["steps"]) == (["2", "3"], 2)
    assert "No episode was held out by both" in refused(
        "eval", f"checkpoint={sound}", "compare=overlapping", "data.episodes=[0,4]"
    )


@pytest.mark.parametrize("count", [2, 4, 8])
def test_the_intervals_cover_the_truth_even_with_few_episodes(count):
    random = np.random.default_rng(count)
    samples = 1 + 0.1 * random.normal(size=(1000, 2, count))
    means, ratios = [student_mean(a) for a, _ in samples], [ratio_of_means(a * b, b) for a, b in samples]
    for estimates in (means, ratios):
        assert 0.93 < np.mean([each.low < 1 < each.high for each in estimates]) < 0.97


def test_the_interval_of_an_error_stops_at_zero():
    assert student_mean(np.array([1.0, 5.0]), least=0).low == 0 > student_mean(np.array([1.0, 5.0])).low
    assert np.isnan(student_mean(np.array([1.0]), least=0).low)
