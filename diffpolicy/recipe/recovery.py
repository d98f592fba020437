"""Demonstrations never leave their own paths, so training displaces the robot, and blends one path with another."""

from collections import defaultdict
from typing import Any

import numpy as np

from diffpolicy.data.profile import Profile
from diffpolicy.modalities.text import MAX_SAVED_SENTENCES
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.recipe.transforms import gripper_poses
from diffpolicy.robot.detection import correlations

MEDIAN_SHARE = 0.75  # of the spacing between demonstrations
MIN_MEDIAN, LARGEST = 0.002, (0.2, 0.5)  # in standard deviations
MAX_POSITION_MEDIAN = 0.05  # position targets lead back more readily than increments, and more noise costs precision
RECOVERY_WAYPOINTS = 4
ALIKE = 0.25  # of a column's standard deviation
LINKED = 0.9  # a correlation
EPISODES_FOR_MIXUP = 16  # fewer lie too far apart


def state_noise(context: Context) -> Choice:
    dataset = context.dataset
    profile, columns = dataset.profile, dataset.profile.state_columns
    parked = {n for n, place in enumerate(columns) if place in dataset.noise}
    driven = [
        n for n in profile.driven("increment" if context.has_increments else "position").values() if n not in parked
    ]
    if not driven or gripper_poses(dataset) or (context.has_cues and not context.has_increments):  # it would blur them
        return None, ""
    median = max(MEDIAN_SHARE * context.spacing, MIN_MEDIAN)
    if not context.has_increments:
        median = min(median, MAX_POSITION_MEDIAN)
    largest, links = float(np.clip(2 * median, *LARGEST)), _links(profile, driven)
    others = {*profile.driven("position").values(), *_start_alike(profile)}
    noisy = {*driven, *others} - parked
    transform = {
        "name": "state_noise",
        "deviations": _deviations(profile, noisy, largest, {key for key, *_ in links}),
        "median": round(min(median / largest, 0.5), 3),
        "increments": [
            [number, *columns[state], profile.robot.columns[number].gain / context["policy.waypoint_stride"]]
            for number, state in profile.driven("increment").items()
            if state in driven
        ],
        "recovery": 1 / RECOVERY_WAYPOINTS,
        "links": links,
    }
    return transform, f"displaced by up to {largest:.2g} deviations in training, the robot learns to find its way back"


def mixup(context: Context) -> Choice:
    dataset = context.dataset
    is_unsuited = (
        len(dataset.training) < EPISODES_FOR_MIXUP
        or context.is_dense  # then a like position says little about what the cameras see
        or any(len(each.values) > 2 for each in dataset.profile.robot.columns)  # two choices would average to a third
        or gripper_poses(dataset)  # with no common origin, the nearest moments are not alike
        or context.has_own_transforms  # one may mirror half of a pair
    )
    return (False, "") if is_unsuited else (True, "blends of like moments fill the gaps between the demonstrations")


def ignore_distractors(context: Context) -> Choice:
    if not 1 < len(context.dataset.tasks) < MAX_SAVED_SENTENCES or context.has_own_transforms:
        return False, ""
    return True, "or a task would tell its episodes apart by where the other tasks' objects lie"


def _deviations(profile: Profile, noisy: set[int], share: float, linked_keys: set[str]) -> dict[str, list[float]]:
    """For each column of the keys that move: that `share` of its spread if it is `noisy`, or else 0."""
    keys, deviations = linked_keys | {profile.state_columns[n][0] for n in noisy}, defaultdict(list)
    for n, (key, _) in enumerate(profile.state_columns):
        if key in keys:
            deviations[key].append(float(f"{share * profile.state_spreads[n] * (n in noisy):.3g}"))
    return deviations


def _start_alike(profile: Profile) -> list[int]:
    """Columns such as a door's angle, which only show how far the task has got.

    Without noise, a policy leans on their last digits. An object that starts anywhere must be seen exactly.
    """
    starts = np.stack([each.states[0] for each in profile.trajectories])
    return np.flatnonzero(starts.std(0) < ALIKE * profile.state_spreads).tolist()


def _links(profile: Profile, driven: list[int]) -> list[list[Any]]:
    """The other columns that go with a driven one both in value and in change."""
    states = np.concatenate([each.states for each in profile.trajectories])
    changes = np.concatenate([np.diff(each.states, axis=0) for each in profile.trajectories])
    in_value, in_change = (correlations(values, values[:, driven]) for values in (states, changes))
    links = []
    for n, fits in enumerate(np.minimum(np.abs(in_value), np.abs(in_change))):
        if n not in driven and fits.max() > LINKED:
            leader = driven[fits.argmax()]
            gain = in_value[n, fits.argmax()] * states[:, n].std() / states[:, leader].std()
            links.append([*profile.state_columns[n], *profile.state_columns[leader], float(gain)])
    return links
