"""Which frames of a takeover show what the person meant the robot to do. Axes: N frames of one episode, A action."""

from collections.abc import Mapping

import numpy as np

from diffpolicy.policy.spec import PolicySpec
from diffpolicy_client.robot import Robot

JUMP = 3  # times the steps before and after it, which no motion can be


def gaps(spec: PolicySpec, vectors: Mapping[str, np.ndarray], taken_over: np.ndarray) -> np.ndarray:
    """(N,): the frames that do not go on from the one before.

    Some recorders write nothing while they are paused, so a reset shows only as a jump. And what the policy does
    once it has been handed the robot back is no part of the correction.
    """
    is_gap = np.r_[False, taken_over[:-1] & ~taken_over[1:]]
    for key in vectors.keys() & spec.columns.keys():
        steps, largest = np.abs(np.diff(vectors[key].reshape(len(is_gap), -1), axis=0)), spec.columns[key].max_step
        around = np.vstack([0 * steps[:1], steps, 0 * steps[:1]])
        is_gap[1:] |= ((steps > JUMP * np.maximum(around[:-2], around[2:])) & (steps > largest)).any(1)
    return is_gap


def after_handovers(
    spec: PolicySpec, vectors: Mapping[str, np.ndarray], actions: np.ndarray, taken_over: np.ndarray, is_gap: np.ndarray
) -> np.ndarray:
    """(N,): `taken_over`, less the frames in which the robot is still catching up with a leader arm that was elsewhere.

    A robot under the policy's limits would need at least as long, which serves where no reading tells.
    """
    robot, imitated, last = Robot(spec.controlled_robot.model_dump()), taken_over.copy(), actions[0]
    columns = spec.controlled_robot.columns
    is_position = np.array([each.kind == "position" for each in columns])
    leads, steps = np.array([(each.max_lead or np.inf, each.max_step or np.inf) for each in columns]).T
    for frame, action in enumerate(actions):
        last = action if is_gap[frame] or not taken_over[frame] else last
        way = robot.difference(action, last)
        ahead = robot.difference(action, robot.holding({key: values[frame] for key, values in vectors.items()}))
        imitated[frame] &= not (is_position & ((np.abs(way) > steps) | (np.abs(ahead) > leads))).any()
        last = last + way.clip(-steps, steps)
    return imitated
