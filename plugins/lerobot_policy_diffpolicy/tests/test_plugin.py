"""From `lerobot-record` to `lerobot-rollout` and back, with LeRobot's own commands."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gym_pusht.envs import PushTEnv
from mock_arm import HOME, JOINTS, SWING, MockArm, arm, dataset, leader, lerobot

import diffpolicy
from diffpolicy.cli.main import main

TINY = {"train.steps": 20, "train.batch_size": 8, "eval.episodes": 0, "device": "cpu", "data.cache_dir": None}
SMALL_FRAMES = {"image.resize": [24, 32], "encoder": "small_cnn", "data.cache_dir": "cache"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("arm"))
        lerobot("record", *arm(folder), *leader(folder), *dataset(folder / "demos", episodes=4, seconds=2))
        diffpolicy.train("demos", TINY | SMALL_FRAMES, run_dir="run")
        assert main(["export", "run", "--format", "lerobot", "--output", "exported"]) == 0
        yield folder


def roll_out(folder, *options):
    lerobot(
        "rollout", f"--policy.path={folder / 'exported'}", "--return_to_initial_position=false", *arm(folder, *options)
    )
    return MockArm.commands


def assert_each_joint_got_its_own(commands, names=JOINTS):
    """The joints' ranges do not overlap."""
    assert len(commands) > 5
    offsets = np.array([[command[name] for name in names] for command in commands]) - list(HOME.values())
    assert 0 < np.abs(offsets).max() <= 1.2 * SWING


def test_what_a_rollout_records_opens_in_inspect_and_trains(folder):
    commands = roll_out(folder, "--strategy.type=episodic", *dataset(folder / "trials", episodes=2, seconds=1))
    assert_each_joint_got_its_own(commands)
    assert main(["inspect", "trials", "--successes", "1"]) == 0
    tuned = diffpolicy.train("trials", TINY | {"init_from": "run", "train.steps": 2}, run_dir="tuned")
    assert tuned.fps == 30
    assert tuned.spec.action_columns.names == JOINTS


def test_joints_are_matched_by_name(folder):
    assert_each_joint_got_its_own(roll_out(folder, "--duration=1", f"--robot.joints={','.join(JOINTS[::-1])}"))


def test_joints_and_cameras_can_be_renamed(folder):
    names = [*JOINTS[:-1], "claw.pos"]
    commands = roll_out(
        folder,
        "--duration=1",
        f"--robot.joints={','.join(names)}",
        "--robot.views=side",
        '--policy.rename_joints={"gripper.pos": "claw.pos"}',
        '--rename_map={"observation.images.side": "observation.images.front"}',
    )
    assert_each_joint_got_its_own(commands, names)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--fps=10", "runs at 30 Hz, not 10"),
        (f"--robot.joints={','.join([*JOINTS[:-1], 'claw.pos'])}", r"\['gripper.pos'\], which the robot lacks"),
        (f"--robot.joints={','.join([*JOINTS, 'lift.pos'])}", r"also needs commands for \['lift.pos'\]"),
        ("--robot.views=side", "observes 'observation.images.front'"),
        ("--robot.width=160", r"\(96, 128, 3\), and the robot gives \(96, 160, 3\)"),
    ],
)
def test_a_robot_that_does_not_fit_is_refused_before_it_moves(folder, option, cause):
    with pytest.raises(ValueError, match=cause):
        roll_out(folder, "--duration=1", option)
    assert not MockArm.commands


def test_an_alert_is_logged_once_or_stops_the_robot(folder):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("diffpolicy").addHandler(handler)
    assert len(roll_out(folder, "--duration=1", "--robot.is_dark=true")) > 5
    assert sum("'observation.images.front' is black" in record.getMessage() for record in records) == 1
    with pytest.raises(ValueError, match="is black"):
        roll_out(folder, "--duration=1", "--robot.is_dark=true", "--policy.strict=true")
    assert not MockArm.commands


def test_a_person_takes_over_under_dagger_and_hands_back(folder, monkeypatch):
    keys, press = {10: "space", 15: "tab", 25: "tab", 30: "space"}, []
    monkeypatch.setattr(
        "lerobot.rollout.strategies.dagger.create_key_listener", lambda on_key, **_: press.append(on_key)
    )
    send_action = MockArm.send_action

    def send_and_press(self, action):
        if key := keys.get(len(MockArm.commands)):
            press[0](key)
        elif len(MockArm.commands) == 50:
            press[0]("esc")
        return send_action(self, action)

    monkeypatch.setattr(MockArm, "send_action", send_and_press)
    strategy = "--strategy.type=dagger", "--strategy.record_autonomous=true", "--strategy.smooth_handover=false"
    commands = roll_out(folder, "--duration=60", *strategy, *leader(folder), *dataset(folder / "dagger", 1, 60))
    assert_each_joint_got_its_own(commands[35:])
    assert 0 < diffpolicy.inspect("dagger")["trials"]["intervention_share"] < 1


def test_the_policy_can_be_served_from_elsewhere(folder):
    command = [Path(sys.executable).with_name("diffpolicy"), "serve", "run", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split()[1] for line in server.stdout if line.startswith("Serving"))
            assert_each_joint_got_its_own(roll_out(folder, "--duration=1", f"--policy.server={address}"))
        finally:
            server.terminate()
        assert "connected" in server.stdout.read()


def test_lerobot_eval_acts_as_our_own_agent_does(folder, monkeypatch):
    settings = {"task": "pusht_image", "encoder": "small_cnn", "data.demos": 2, "process.noise_scale": 0}
    policy = diffpolicy.train(settings=TINY | settings | {"data.cache_dir": "cache"}, run_dir="pusht")
    assert main(["export", "pusht", "--format", "lerobot", "--output", "pusht_exported"]) == 0
    step, steps = PushTEnv.step, {}

    def watched(self, action):
        steps.setdefault(id(self), []).append((self.get_obs(), action))
        return step(self, action)

    monkeypatch.setattr(PushTEnv, "step", watched)
    options = "--env.episode_length=20", "--eval.n_episodes=2", "--eval.batch_size=2", "--eval.use_async_envs=false"
    lerobot("eval", "--policy.path=pusht_exported", "--env.type=pusht", "--output_dir=scores", *options)
    assert json.loads(Path("scores/eval_info.json").read_text())["overall"]["n_episodes"] == len(steps) == 2
    for episode in steps.values():
        agent = policy.agent()
        ours = [agent.act({"image": seen["pixels"], "agent_pos": seen["agent_pos"]}) for seen, _ in episode]
        np.testing.assert_allclose(ours, [action for _, action in episode], atol=1e-3)
