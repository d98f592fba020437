"""From the network's waypoints to an action for each step."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from tests.policies import POLICY, tiny_policy

STRIDE, HORIZON = 4, POLICY["horizon"]
TIMES = np.arange((HORIZON - 1) * STRIDE + 1) / STRIDE


def actions_between(waypoints, *columns, smoothing=0, n_obs_steps=1, **sections):
    """What a policy predicts if its network plans these waypoints (H,A)."""
    waypoints = torch.tensor(np.array(waypoints), dtype=torch.float32).reshape(1, HORIZON, -1)
    timing = {"waypoint_stride": STRIDE, "n_obs_steps": n_obs_steps, "n_action_steps": len(TIMES) - n_obs_steps + 1}
    robot = {"columns": [{"name": str(number), **each} for number, each in enumerate(columns)]} if columns else None
    policy = tiny_policy(
        policy=POLICY | timing,
        continuity={"steps": 0, "smoothing": smoothing},
        action_dim=waypoints.shape[2],
        robot=robot,
        **sections,
    )
    policy.preprocessor.decode_actions = lambda *arguments: waypoints
    return policy.predict({"joints": np.zeros((1, n_obs_steps, 4))})[0]


@pytest.mark.parametrize("n_obs_steps", [1, 1 + STRIDE])
def test_a_straight_line_is_neither_bent_nor_delayed(n_obs_steps):
    actions = actions_between(1000 + 2 * np.arange(HORIZON), {"kind": "position"}, smoothing=3, n_obs_steps=n_obs_steps)
    np.testing.assert_allclose(actions[:, 0], 1000 + 2 * TIMES[n_obs_steps - 1 :], atol=1e-3)


def test_only_position_targets_are_smoothed_and_a_discrete_column_has_no_values_in_between():
    kinds, zigzag = ["position", "gripper", "velocity", "increment", "unknown", "discrete"], [0, 2, 0, 2, 0, 2]
    actions = actions_between(np.tile(zigzag, (len(kinds), 1)).T, *({"kind": kind} for kind in kinds), smoothing=3)
    position, *linear, discrete = actions.T
    np.testing.assert_allclose(linear, [np.interp(TIMES, range(HORIZON), zigzag)] * len(linear), atol=1e-6)
    assert np.abs(np.diff(position, 2)).max() < np.abs(np.diff(linear[0], 2)).max() / 10
    assert discrete.tolist() == [zigzag[int(time + 0.5)] for time in TIMES]


@pytest.mark.parametrize("smoothing", [0, 3])
@pytest.mark.parametrize("middle", [0, 180])
def test_an_angle_crosses_its_seam_the_short_way(middle, smoothing):
    def wrapped(times):
        return (8 * times + 341) % 360 - 180 + middle

    column = {"kind": "position", "wrap": (360, middle), "max_step": 3}
    actions = actions_between(wrapped(np.arange(HORIZON)), column, smoothing=smoothing)
    np.testing.assert_allclose(actions[:, 0], wrapped(TIMES), atol=1e-3)


@pytest.mark.parametrize("format", ["axis_angle", "quaternion_xyzw"])
def test_a_rotation_turns_evenly_where_its_sign_flips(format):
    def turned(times):
        return Rotation.from_rotvec(np.outer(np.pi - 0.23 + 0.1 * times, [0.6, 0, 0.8]))

    turns, is_quaternion = turned(np.arange(HORIZON)), format != "axis_angle"
    waypoints = turns.as_quat(canonical=True) if is_quaternion else turns.as_rotvec()
    assert np.abs(np.diff(waypoints, axis=0)).max() > 1
    actions = actions_between(waypoints, transforms={"six": {"name": "rotation_6d", "format": format, "actions": [0]}})
    found = (Rotation.from_quat if is_quaternion else Rotation.from_rotvec)(actions.astype(float))
    assert (found * turned(TIMES).inv()).magnitude().max() < 1e-3
