"""How chunks join the commands before them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from diffpolicy.data.profile import ActionColumn, Profile
from diffpolicy.policy.continuity import coasting_weights
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.recipe.transforms import gripper_poses
from diffpolicy.registry import AUTO

MERGE_SPACINGS, MIN_MERGE_STEPS, MAX_MERGE_SECONDS = 6, 3, 0.9
SETTLE_SHARE, SMOOTHING_SHARE = 1.1, 0.11  # of the merge
COASTING_SECONDS = 0.4
MAX_WINDOWS = 3000
SAME_UNITS = 1.5  # a fitted gain within this factor of 1 is a joint that lags or falls short, not another unit
MOMENTA = [
    (older / 10, total - older / 10)
    for total in (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.94, 0.97, 1)
    for older in range(-6, 5)
]


def columns(context: Context) -> Choice:
    profile, poses = context.dataset.profile, gripper_poses(context.dataset)
    turning = {column for pose in poses for column in range(pose.start + 3, pose.start + 6)}
    numbers = [n for n in profile.joints() if n not in turning]
    if not numbers or context.has_increments:
        return [], "chunks run as planned, since the actions are not position targets"
    if context["continuity.steps"] == AUTO and _merge_steps(context) < MIN_MERGE_STEPS:
        return [], "chunks run as planned, since the demonstrations lie closer together than one step moves"
    steps = context.steps_in(COASTING_SECONDS)
    errors = {n: _coasting_errors([each.actions[:, n] for each in profile.trajectories], steps) for n in numbers}
    for pose in poses:  # one momentum for x, y and z, whichever way the axes point
        xyz = errors.keys() & range(pose.start, pose.start + 3)
        errors |= dict.fromkeys(xyz, np.sum([errors[n] for n in xyz], axis=0))
    joined = [
        {"action": n, "momentum": [round(each, 3) for each in MOMENTA[errors[n].argmin()]], **_joint(profile, n)}
        for n in numbers
    ]
    return joined, f"chunks go on from the last commands in the {len(joined)} columns that are position targets"


def steps(context: Context) -> Choice:
    if not context["continuity.columns"]:
        return 0, ""
    count, spacing = _merge_steps(context), context.spacing.steps
    return count, f"they merge into the plan, which may be {spacing:.1f} steps away, as demonstrations are from another"


def settle_steps(context: Context) -> Choice:
    return round(SETTLE_SHARE * max(context["continuity.steps"], 1), 1), ""


def smoothing(context: Context) -> Choice:
    return min(round(SMOOTHING_SHARE * context["continuity.steps"], 1), 100), ""


def _merge_steps(context: Context) -> int:
    return min(round(MERGE_SPACINGS * context.spacing.steps), context.steps_in(MAX_MERGE_SECONDS))


def _coasting_errors(series: Sequence[np.ndarray], steps: int) -> np.ndarray:
    """The mean absolute error of each of `MOMENTA` over `steps`."""
    long_enough = [sliding_window_view(values, 3 + steps) for values in series if len(values) >= 3 + steps]
    windows = np.concatenate(long_enough or [np.zeros((1, 3 + steps))])
    windows = windows[:: 1 + len(windows) // MAX_WINDOWS]
    weights = coasting_weights(torch.tensor(MOMENTA), steps).movedim(1, 0).numpy()
    return np.abs(np.diff(windows[:, :3]) @ weights - (windows[:, 3:] - windows[:, 2:3])).mean((1, 2))


def _joint(profile: Profile, number: int) -> dict[str, Any]:
    """What command holds the joint where it is, going by the starts of the episodes."""
    column: ActionColumn = profile.actions[number]
    assert column.state is not None
    gain = float(np.sign(column.gain)) if 1 / SAME_UNITS < abs(column.gain) < SAME_UNITS else column.gain
    offset = np.median(
        [actions[0, number] - gain * states[0, column.state] for states, actions in profile.trajectories]
    )
    state = profile.state_columns[column.state]
    return {"state": state, "lag": column.lag, "gain": gain, "offset": float(offset), "wrap": column.wrap}
