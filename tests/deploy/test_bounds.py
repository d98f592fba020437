import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from diffpolicy import UserError
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.policy.fine_tuning import start_from
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy_client import Client
from diffpolicy_client.robot import Robot
from tests.deploy.arm import HOME, demonstration, observations, policy_for
from tests.helpers import make_policy, write_zarr
from tests.policies import tiny_policy
from tests.serving import serving

RELATIVE = "+transforms.relative={name:relative_actions,anchor:state}"
DEMONSTRATED = np.concatenate([demonstration(seed)[1] for seed in range(5)])
LOW, HIGH = DEMONSTRATED.min(0), DEMONSTRATED.max(0)
FASTEST = np.max([np.abs(np.diff(demonstration(seed)[1], axis=0)).max(0) for seed in range(5)], axis=0)


def actions_of(agent, scale=1):
    return np.array([agent.act({"state": scale * now["state"]}) for now in observations(seed=9, steps=30)])


def outside(actions):
    """As a share of the demonstrated range."""
    return (np.maximum(LOW - actions, actions - HIGH) / (HIGH - LOW)).max()


@pytest.mark.parametrize(
    ("overrides", "scale"), [([RELATIVE], 1000), (["process=flow"], 1), (["continuity.steps=12"], 57.3)]
)
def test_actions_keep_near_the_demonstrated_range_and_speed_unless_told_otherwise(arm, overrides, scale):
    policy = policy_for(arm, *overrides)
    for agent in (policy.agent(0), RealTimeAgent(policy, 0, latency=2, join="plain")):
        actions = actions_of(agent, scale)
        assert outside(actions) < 0.1
        assert (np.abs(np.diff(actions, axis=0)) <= 1.501 * FASTEST).all()
    assert outside(actions_of(policy_for(arm, *overrides, "policy.bounded=false").agent(0), scale)) > 0.1


def test_from_a_command_out_of_range_it_returns_at_the_demonstrated_speed(arm):
    far = HIGH + 100
    action = policy_for(arm).agent(0).act({"state": HOME, "previous_action": far})
    np.testing.assert_allclose(far - action, 1.5 * FASTEST, rtol=1e-4)


def test_a_robot_that_stands_out_of_range_is_not_thrown_into_it(arm):
    far = HIGH + 100
    assert (np.abs(policy_for(arm).agent(0).act({"state": far}) - far) < 2 * FASTEST).all()


def test_a_fine_tune_keeps_the_range_of_its_source(arm, tmp_path):
    states, commands = demonstration(0, steps=5)
    policy = policy_for(write_zarr(tmp_path / "few.zarr", {"state": states, "action": commands}, [5]))
    start_from(policy, policy_for(arm))
    assert policy.spec.action_columns.low == LOW.tolist()
    assert policy.limits.low.numpy() == pytest.approx(LOW - 0.05 * (HIGH - LOW))


@pytest.mark.parametrize("reading", [np.nan, np.inf, np.finfo(np.float32).max])
def test_a_missing_reading_is_refused_at_once_in_mid_chunk_and_changes_nothing(arm, reading):
    policy, steps = policy_for(arm), observations(seed=9, steps=30)
    with serving(policy) as address, Client(address) as client:
        for agent, error in [
            (policy.agent(0), UserError),
            (RealTimeAgent(policy, 0, 2), UserError),
            (client.agent(0), ValueError),
        ]:
            expected = actions_of(agent)
            agent.reset()
            actions = [agent.act(now) for now in steps[:3]]
            with pytest.raises(error, match="'state' holds a NaN"):
                agent.act({"state": np.float32([0, reading, 0])})
            np.testing.assert_array_equal(actions + [agent.act(now) for now in steps[3:]], expected)


def test_the_local_agent_never_returns_a_non_finite_action(arm):
    policy = policy_for(arm)
    policy.action_normalizer.center[..., 0] = torch.inf
    with pytest.raises(UserError, match="non-finite"):
        policy.agent().act({"state": HOME})


def test_blending_keeps_a_wrist_near_a_half_turn(tmp_path):
    random = np.random.default_rng(0)
    half_turn, wobble = Rotation.from_rotvec([np.pi, 0, 0]), Rotation.from_rotvec(random.uniform(-0.06, 0.06, (40, 3)))
    actions = np.hstack([random.normal(size=(40, 1)), (half_turn * wobble).as_rotvec()])
    path = write_zarr(tmp_path / "wrist.zarr", {"state": random.normal(size=(40, 2)), "action": actions}, [20, 40])
    policy = make_policy(path, "+transforms.six={name:rotation_6d,format:axis_angle,actions:[1]}")
    agent = RealTimeAgent(policy, seed=0, latency=2, join="blend")
    commands = np.array([agent.act({"state": random.normal(size=2)}) for _ in range(60)])
    assert commands[:, 1].min() < -3 < 3 < commands[:, 1].max()
    assert np.degrees((Rotation.from_rotvec(commands[:, 1:]) * half_turn.inv()).magnitude()).max() < 10


def test_quaternions_and_angles_blend_the_short_way_round():
    columns = [ActionColumn(name="turn", wrap=(360, 0)), *[ActionColumn(name="other")] * 5]
    robot = Robot(RobotSpec(columns=columns, rotations=[(1, "quaternion_xyzw")]).model_dump())
    old, new = np.array([[170, 0, 0, 0.6, -0.8, 0]]), np.array([[-160, 0, 0, 0.6, 0.8, 4]])
    np.testing.assert_allclose(robot.blend(old, new, np.array([[0.5]])), [[-175, 0, 0, 0, 1, 2]])


def test_poses_relative_to_the_gripper_may_have_any_origin():
    robot = {"columns": [{"name": str(number), "low": -1.1, "high": 1.1, "max_step": 9} for number in range(7)]}
    transforms = {
        "six": {"name": "rotation_6d", "format": "axis_angle", "actions": [3], "observations": {"turn": [0]}},
        "pose": {"name": "relative_pose", "position": "place", "rotation": "turn", "observations": True},
    }
    policy = tiny_policy(vectors={"place": [3], "turn": [3]}, action_dim=7, robot=robot, transforms=transforms)
    here, there = (policy.agent(0).act({"place": np.full(3, origin), "turn": [0, 0, 1]}) for origin in (0, 50))
    np.testing.assert_allclose(there - here, [50, 50, 50, 0, 0, 0, 0], atol=1e-3)
    assert abs(here[6]) <= 1.1001
