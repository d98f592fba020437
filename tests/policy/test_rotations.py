import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import diffpolicy
from diffpolicy import UserError
from diffpolicy.policy.transforms.rotations import WIDTHS, from_6d, from_matrix, to_6d, to_matrix
from diffpolicy.registry import TRANSFORMS
from tests.helpers import write_zarr

AS_SCIPY_WRITES = {
    "axis_angle": lambda rotation: rotation.as_rotvec(),
    "quaternion_xyzw": lambda rotation: rotation.as_quat(canonical=True),
    "quaternion_wxyz": lambda rotation: np.roll(rotation.as_quat(canonical=True), 1, axis=-1),
    "euler_xyz": lambda rotation: rotation.as_euler("xyz"),
}


def tensor(values):
    return torch.tensor(np.array(values), dtype=torch.float32)


@pytest.mark.parametrize("format", WIDTHS)
def test_rotations_agree_with_scipy(format):
    rotations = Rotation.random(500, 0)
    values, matrices = tensor(AS_SCIPY_WRITES[format](rotations)), tensor(rotations.as_matrix())
    torch.testing.assert_close(to_matrix(values, format), matrices, atol=1e-5, rtol=0)
    torch.testing.assert_close(from_matrix(from_6d(to_6d(matrices)), format), values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("format", WIDTHS)
def test_no_turn_half_turns_and_gimbal_lock_survive_the_round_trip(format):
    turns = [[0, 0, 0], [0, 0, math.pi], [0, 0, 3.2], [math.pi, 0, 0], [0, math.pi / 2, 0], [1e-7, 0, 0]]
    locked = to_matrix(tensor([[0.3, math.pi / 2, -0.9]]), "euler_xyz")
    matrices = torch.cat([to_matrix(tensor(turns), "axis_angle"), locked])
    back = from_matrix(from_6d(to_6d(matrices)), format)
    torch.testing.assert_close(to_matrix(back, format), matrices, atol=1e-5, rtol=0)
    if format == "axis_angle":
        assert back[2].tolist() == pytest.approx([0, 0, 3.2 - 2 * math.pi], abs=1e-5)


def test_a_quarter_turn_about_z_pins_the_quaternion_order():
    half = 0.5**0.5
    for format, values in {"quaternion_xyzw": [0, 0, half, half], "quaternion_wxyz": [half, 0, 0, half]}.items():
        assert (to_matrix(tensor(values), format) @ tensor([1, 0, 0])).tolist() == pytest.approx([0, 1, 0], abs=1e-6)


def test_two_arms_keep_their_other_columns():
    transform = TRANSFORMS.build({"name": "rotation_6d", "format": "axis_angle", "actions": [10, 3]})
    actions = torch.rand(2, 4, 14, generator=torch.Generator().manual_seed(0))
    encoded = transform.encode(actions, {})
    assert encoded.shape == (2, 4, 20)
    assert torch.equal(encoded[..., 9:13], actions[..., 6:10])
    torch.testing.assert_close(transform.decode(encoded, {}), actions, atol=1e-5, rtol=0)
    with pytest.raises(UserError, match="run past the 12 columns"):
        transform.check({}, 12)


def test_a_relative_pose_is_the_same_wherever_the_robot_stands():
    transform = TRANSFORMS.build({"name": "relative_pose", "position": "p", "rotation": "r"})
    hand, target, base = tensor(Rotation.random(3, 1).as_matrix())
    position, aim, gripper = tensor([1, 2, 3]), tensor([1.5, 2, 2]), tensor([0.7])
    encoded = []
    for turn, offset in ((torch.eye(3), 0), (base, 5)):
        obs = {"p": (turn @ position + offset)[None, None], "r": to_6d(turn @ hand)[None, None]}
        actions = torch.cat([turn @ aim + offset, to_6d(turn @ target), gripper])[None, None]
        encoded.append(transform.encode(actions, obs))
        torch.testing.assert_close(transform.decode(encoded[-1], obs), actions, atol=1e-5, rtol=0)
    torch.testing.assert_close(*encoded, atol=1e-5, rtol=0)
    assert encoded[0][0, 0, -1] == gripper


def test_grippers_between_joints_stay_absolute():
    transform = TRANSFORMS.build({"name": "relative_actions", "anchor": "q", "absolute": [1, 3]})
    assert transform.encode(torch.zeros(1, 1, 4), {"q": torch.ones(1, 2, 4)}).tolist() == [[[-1, 0, -1, 0]]]


def test_a_policy_learns_in_6d_and_answers_in_quaternions(train, tmp_path):
    pose = np.concatenate([np.random.default_rng(0).normal(size=(20, 3)), Rotation.random(20, 0).as_quat()], axis=1)
    data = write_zarr(tmp_path / "arm.zarr", {"action": np.roll(pose, -1, 0), "pose": pose}, [10, 20])
    run_dir = train(
        f"data.path={data}",
        "+transforms.parts={name:split,key:pose,into:{xyz:3,quat:4}}",
        "+transforms.six={name:rotation_6d,format:quaternion_xyzw,actions:[3],observations:{quat:[0]}}",
        "+transforms.relative={name:relative_pose,position:xyz,rotation:quat}",
    )
    chunk = diffpolicy.load(run_dir).predict({"pose": pose[None, :2]}, noise=np.ones((1, 16, 9)))
    assert chunk.shape == (1, 5, 7)
    np.testing.assert_allclose(np.linalg.norm(chunk[..., 3:], axis=-1), 1, atol=1e-5)
