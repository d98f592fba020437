"""Representations that a network can learn: no jumps in angles and rotations, and no dependence on an origin."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.profile import column_names
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.utils.text import listed

UMI_POSITION = re.compile(r"(robot\d+)_eef_pos\[0\]")
SURE_PAIR = 0.9  # a correlation. A wrong pair would add an unrelated sensor's reading to the commands


class GripperPose(NamedTuple):
    """Six columns of the action from `start`, and the keys that observe them."""

    start: int
    position: str
    rotation: str


def gripper_poses(dataset: Dataset) -> list[GripperPose]:
    """Of a UMI recording, whose origin is wherever its map happened to begin."""
    names = column_names(dataset.source, dataset.action_keys) if "umi" in dataset.source.format else []
    matches = {start: match[1] for start, name in enumerate(names) if (match := UMI_POSITION.fullmatch(name))}
    poses = [GripperPose(start, f"{robot}_eef_pos", f"{robot}_eef_rot_axis_angle") for start, robot in matches.items()]
    return [pose for pose in poses if {pose.position, pose.rotation} <= set(dataset.obs_keys)]


def relative_targets(context: Context) -> Choice:
    """For each joint whose reading tells which command would hold it, unless it wraps or is in a frame of its own.

    Offsets carry over to places between the demonstrations. Where none are left, cameras learn absolute ones better.
    """
    profile = context.dataset.profile
    if context.is_dense or context.transforms("object") or gripper_poses(context.dataset):
        return None, ""
    columns = {number: profile.robot.columns[number] for number in profile.driven("position")}
    pairs = [
        [number, *each.state, each.gain]
        for number, each in columns.items()
        if each.state and each.tolerance is not None and not (each.wrap or each.state_wrap)
        if each.correlation > SURE_PAIR and each.state not in context.dataset.noise
    ]
    if not pairs:
        return None, ""
    return {"name": "relative_targets", "pairs": pairs}, "offsets from where the joints are can be learnt more finely"


def angles(context: Context) -> Choice:
    profile, skipped = context.dataset.profile, gripper_poses(context.dataset)
    actions = {n: column.wrap for n, column in enumerate(profile.robot.columns) if column.wrap}
    states = {n: wrap for n, wrap in enumerate(profile.state_wraps) if wrap and n not in _replaced(context)}
    if skipped or not (actions or states):
        return None, ""
    observations = defaultdict(list)
    for number, wrap in states.items():
        key, column = profile.state_columns[number]
        observations[key].append([column, *wrap])
    transform = {"name": "angles", "actions": [[n, *wrap] for n, wrap in actions.items()], "observations": observations}
    names = [*(profile.robot.columns[n].name for n in actions), *(profile.state_names[n] for n in states)]
    return transform, f"sine and cosine of what wraps around: {listed(list(dict.fromkeys(names)))}"


def _replaced(context: Context) -> set[int]:
    """The state columns that an object's frame has taken the place of."""
    hidden = [each["columns"] for each in context.transforms("object") if each["name"] == "ignore_columns"]
    places = {(key, column) for each in hidden for key, columns in each.items() for column in columns}
    return {n for n, place in enumerate(context.dataset.profile.state_columns) if place in places}


def rotations(context: Context) -> Choice:
    if poses := gripper_poses(context.dataset):
        return _relative_poses(poses), "poses relative to the gripper's, so that the origin does not matter"
    profile, chosen = context.dataset.profile, []
    action_starts = {rotation: rotation.start for rotation in profile.robot.rotations}
    for format, wider in (("quaternion_xyzw", 2), ("axis_angle", 3)):
        observations = defaultdict(list)
        for rotation in profile.state_rotations:
            key, column = profile.state_columns[rotation.start]
            # The quaternions before it in its key have been widened already.
            earlier = [r for r in profile.state_rotations if r < rotation and profile.state_columns[r.start][0] == key]
            if rotation.format == format:
                observations[key].append(column + sum(2 for r in earlier if r.format != format == "axis_angle"))
        actions = [start for rotation, start in action_starts.items() if rotation.format == format]
        action_starts = {
            r: start + wider * sum(other < start for other in actions) for r, start in action_starts.items()
        }
        if actions or observations:
            chosen.append({"name": "rotation_6d", "format": format, "actions": actions, "observations": observations})
    return chosen or None, "6D, since the recorded rotations flip sign" * bool(chosen)


def _relative_poses(poses: list[GripperPose]) -> list[dict[str, Any]]:
    widen = {
        "name": "rotation_6d",
        "format": "axis_angle",
        "actions": [pose.start + 3 for pose in poses],
        "observations": {pose.rotation: [0] for pose in poses},
    }
    relative = [
        {
            "name": "relative_pose",
            "position": pose.position,
            "rotation": pose.rotation,
            "start": pose.start + 3 * number,
        }
        | {"observations": True, "others": [[other.position, other.rotation] for other in poses[number + 1 :]]}
        for number, pose in enumerate(poses)
    ]
    return [widen, *relative]
