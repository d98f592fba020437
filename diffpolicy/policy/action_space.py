"""What a policy's transforms tell of its action's columns, as the dataset has them."""

import math
from typing import Any, NamedTuple

import numpy as np

from diffpolicy.policy.spec import PolicySpec
from diffpolicy.policy.transforms.rotations import WIDTHS

SPEED = 1.5  # times the largest demonstrated step
MIN_SPEED = 0.01  # of a column's range in a step, for one that never changes within an episode


class _Layout(NamedTuple):
    angles: list[tuple[int, float, float]]
    """Each one's column, period and middle."""
    rotations: list[tuple[int, str]]
    """Each one's first column and format."""
    free_poses: list[list[int]]
    """The columns, x, y and z first, of each pose that may have any origin."""

    @property
    def turning(self) -> list[int]:
        """The columns that may jump while the robot hardly turns."""
        rotations = [column for start, format in self.rotations for column in range(start, start + WIDTHS[format])]
        return rotations + [column for column, _, _ in self.angles]


def describe(spec: PolicySpec) -> dict[str, Any]:
    """The arguments of the client's `ActionSpace`."""
    layout = _layout(spec)
    return {"max_step": max_steps(spec).tolist(), "angles": layout.angles, "rotations": layout.rotations}


def unbounded_ranges(spec: PolicySpec) -> list[int]:
    layout = _layout(spec)
    return layout.turning + [column for pose in layout.free_poses for column in pose]


def max_steps(spec: PolicySpec) -> np.ndarray:
    """(A,): the largest change from one action to the next."""
    if not (spec.is_bounded and (columns := spec.action_columns)):
        return np.full(spec.action_dim, math.inf)
    steps = np.maximum(SPEED * np.array(columns.max_step), MIN_SPEED * np.subtract(columns.high, columns.low))
    steps[steps == 0] = math.inf  # a constant column, which its range holds
    layout = _layout(spec)
    for pose in layout.free_poses:  # whichever way the axes point
        steps[pose[:3]], steps[pose[3:]] = np.linalg.norm(steps[pose[:3]]), math.inf
    steps[layout.turning] = math.inf
    return steps


def _layout(spec: PolicySpec) -> _Layout:
    layout = _Layout([(each.action, *each.wrap) for each in spec.continuity.columns if each.wrap], [], [])
    origins = list(range(spec.action_dim))  # of each column as it reaches a transform
    for transform in filter(None, spec.transforms.values()):
        if transform["name"] == "angles":
            layout.angles.extend((origins[column], period, middle) for column, period, middle in transform["actions"])
            origins += [origins[column] for column, _, _ in transform["actions"]]
        elif transform["name"] == "affine":
            first = [column for column, _, _ in transform["actions"]]
            origins = [origins[n] for n in first] + [origin for n, origin in enumerate(origins) if n not in first]
        elif transform["name"] == "relative_actions":
            layout.angles.extend((origins[column], *wrap) for column, *wrap in transform["wraps"])
        elif transform["name"] == "rotation_6d":
            width = WIDTHS[transform["format"]]
            for start in sorted(transform["actions"], reverse=True):
                if transform["format"] == "euler_xyz":
                    layout.angles.extend((column, math.tau, 0.0) for column in origins[start : start + width])
                else:
                    layout.rotations.append((origins[start], transform["format"]))
                origins[start:start] = [origins[start]] * (6 - width)
        elif transform["name"] == "relative_pose" and transform["observations"]:
            layout.free_poses.append(origins[transform["start"] : transform["start"] + 9])
    return layout
