"""Each action column's kind is found from the data alone, and settings correct it."""

from pathlib import Path

import numpy as np
import pytest

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.config.settings import DataSettings
from diffpolicy.data.dataset import open_dataset
from diffpolicy.robot import ActionColumn, RobotSpec
from tests.recipe.recordings import ARM_ORDER, arm_episodes, disguised, following, velocity_episodes


def analogue_gripper(frames, number):
    return np.interp(np.arange(frames), [40 + number, 46 + number], [1 - 0.02 * number, 0.3 + 0.03 * number])


def measured_velocity(frames, number):
    return np.interp(np.arange(frames), [2, 5, 50 + number, 80, 83], [0, 0.5, 0.5 - 0.02 * number, 0.3, 0])


def gear(frames, number):
    return np.random.default_rng(number).integers(4, size=frames // 10).repeat(10).astype(float)


def arm_with(column):
    """Four joints, and a further action. The state follows it too, unless it is a gear."""
    episodes = []
    for number, each in enumerate(arm_episodes()):
        action = column(len(each["action"]), number)[:, None]
        state = np.hstack([each["state"], following(action)]) if column is not gear else each["state"]
        episodes.append({"state": state, "action": np.hstack([each["action"][:, :4], action])})
    return episodes


def robot_in(episodes):
    return open_dataset(DataSettings(), episodes).profile.robot


FURTHER = [(analogue_gripper, "gripper"), (measured_velocity, "velocity"), (gear, "discrete")]


@pytest.mark.parametrize(("column", "kind"), FURTHER)
def test_what_is_no_joint_is_told_from_the_joints(column, kind):
    *joints, further = robot_in(arm_with(column)).columns
    assert [(each.kind, each.state) for each in joints] == [("position", ("state", n)) for n in ARM_ORDER]
    assert (further.kind, further.values) == (kind, [0, 1, 2, 3] if column is gear else [])


def test_increments_are_found_with_their_gain():
    columns = robot_in(velocity_episodes()).columns
    assert [(each.kind, each.state) for each in columns] == [("increment", ("state", n)) for n in range(3)]
    assert [each.gain for each in columns] == pytest.approx([20] * 3, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("column", "kind"), FURTHER)
def test_kinds_and_relations_do_not_depend_on_the_columns_order_or_units(column, kind, seed):
    # A velocity's zero and a gear's whole numbers are part of what they are.
    kept = {"velocity": {"shifts": False}, "discrete": {"shifts": False, "scales": [-3, 1, 10]}}.get(kind, {})
    episodes, orders = disguised(arm_with(column), seed, **kept)
    for found, original in zip(robot_in(episodes).columns, orders["action"], strict=True):
        assert found.kind == ("position" if original < 4 else kind)
        if original < 4:
            assert orders["state"][found.state[1]] == ARM_ORDER[original]
            at_rest = episodes[0]["sensors"][0, found.state[1]], episodes[0]["action"][0, orders["action"] == original]
            spread = episodes[0]["action"][:, orders["action"] == original].std()
            assert abs(found.gain * at_rest[0] + found.offset - at_rest[1]) < 0.02 * spread


def test_a_column_is_set_by_its_name_or_its_number():
    columns = [ActionColumn(name="elbow.pos"), ActionColumn(name="claw.pos", kind="discrete", values=[0, 1])]
    elbow, claw = RobotSpec(columns=columns).with_settings({"0.max_step": 2, "claw.pos.kind": "position"}).columns
    assert (elbow.kind, elbow.max_step, claw.kind, claw.values) == ("unknown", 2, "position", [])


def test_training_prints_and_saves_what_was_set(train, capsys):
    run_dir = train("data.obs_keys=[joints]", "robot.0.kind=gripper", "robot.1.high=0.25", "train.stop_at=1")
    assert "Actions   grippers (1): action[0]" in capsys.readouterr().out
    assert main(["train", f"resume={run_dir}"]) == 0
    policy = diffpolicy.load(run_dir)
    assert (policy.spec.robot.columns[0].kind, policy.spec.robot.columns[1].high) == ("gripper", 0.25)
    assert policy.predict({"joints": np.zeros((50, policy.n_obs_steps, 4))}, seed=0)[..., 1].max() == 0.25


def test_evaluation_takes_the_same_settings_and_those_of_continuity(train, pusht):
    run_dir = train("task=pusht_state", f"data.path={pusht}")

    def commands(name, *settings):
        short = ["eval.episodes=1", "env.max_steps=24", "eval.videos=0", f"eval.record={name}"]
        assert main(["eval", f"checkpoint={run_dir}", *short, *settings]) == 0
        return np.load(f"{name}/episodes/episode_000000.npz")["action"]

    assert np.abs(np.diff(commands("as_saved")[:, 0])).max() > 2
    assert np.abs(np.diff(commands("slow", "robot.0.max_step=0.5")[:, 0])).max() == pytest.approx(0.5, abs=1e-3)
    free = ["policy.bounded=false", "robot.0.kind=position", "robot.1.kind=position"]
    plain, joined, smoothed = (
        commands(f"with_{steps}_{width}", *free, f"continuity.steps={steps}", f"continuity.smoothing={width}")
        for steps, width in ((0, 0), (6, 0), (0, 3))
    )
    seams = np.arange(24)[:: diffpolicy.load(run_dir).n_action_steps][1:]
    assert np.abs(joined[seams] - plain[seams]).max() > 1
    assert np.abs(np.diff(smoothed[: seams[0]], 2, axis=0)).max() < np.abs(np.diff(plain[: seams[0]], 2, axis=0)).max()


MISTAKES = [
    ("robot.3.kind=gripper", "robot.3.kind must be robot.COLUMN.FIELD"),
    ("robot.kind=gripper", "robot.kind must be robot.COLUMN.FIELD"),
    ("robot.0.kind=claw", "'gripper'"),
    ("robot.0.max_stpe=1", "max_stpe is not a setting"),
    ("robot.0.max_step=0", "max_step=0"),
    ("robot.0.low=99", "low is above high"),
    ("robot.0.state=[joints,4]", "joints[4] is not observed"),
]


def test_a_mistaken_setting_is_named_by_training_and_by_evaluation(train, robot, refused):
    run_dir = train("data.obs_keys=[joints]")
    for setting, named in MISTAKES:
        assert named in refused("train", f"data.path={robot}", "data.obs_keys=[joints]", "run_dir=new", setting)
        assert not Path("new").exists()
        assert named in refused("eval", f"checkpoint={run_dir}", setting)
    assert "continuity.steps=-1" in refused("eval", f"checkpoint={run_dir}", "continuity.steps=-1")
