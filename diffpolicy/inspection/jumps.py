"""Tells a glitch from a large step that belongs to the motion, by what is known of the robot."""

import numpy as np

from diffpolicy.data.profile import Profile, column_names, read_trajectory
from diffpolicy.data.units import SURE_PAIR
from diffpolicy.inspection.scan import Scan
from diffpolicy.inspection.vector_stats import Anomaly
from diffpolicy.robot.detection import GRIPPER_NAME, VELOCITY_NAME

FOLLOWED = 0.5  # of a leap


def drop_explained_jumps(scan: Scan, profile: Profile) -> None:
    places = [(key, column) for key in scan.action_keys for column in range(len(scan.vectors[key].low))]
    abrupt = _abrupt_columns(profile, places)
    joints = {place: n for n in profile.driven("position") for place in (places[n], profile.robot.columns[n].state)}
    for key, stats in scan.vectors.items():
        names = [f"{key} {name}" for name in column_names(scan.source, [key])]
        stats.jumps = [
            jump
            for jump in stats.jumps
            if (place := (key, jump.column)) not in abrupt
            and not VELOCITY_NAME.search(names[jump.column])
            and not GRIPPER_NAME.search(names[jump.column])
            and not (place in joints and _was_commanded(scan, profile, joints[place], jump, place in places))
        ]


def _abrupt_columns(profile: Profile, places: list[tuple[str, int]]) -> set[tuple[str, int] | None]:
    """Training encodes angles that wrap and rotations that flip. Only a position has to be continuous."""
    columns = profile.robot.columns
    actions = [n for n, each in enumerate(columns) if each.wrap or each.kind not in ("position", "unknown")]
    if profile.robot.of_kind("increment"):  # then a column that only loosely goes with a position is likely one too
        actions += [n for n, each in enumerate(columns) if each.correlation < SURE_PAIR]
    states = [n for n, wrap in enumerate(profile.state_wraps) if wrap]
    states += [n for rotation in profile.state_rotations for n in rotation.columns]
    states += profile.driven("gripper", "velocity", "discrete").values()
    return {*(places[n] for n in actions), *(profile.state_columns[n] for n in states)}


def _was_commanded(scan: Scan, profile: Profile, action: int, jump: Anomaly, is_action: bool) -> bool:
    """Whether the target leapt first and the joint then followed. In a reset, both leap in the same frame."""
    keys = [*profile.keys(), *scan.action_keys]
    if any(jump.episode in scan.unusable(key) or jump.episode in scan.source.gaps.get(key, ()) for key in keys):
        return False
    states, actions = read_trajectory(scan.source, profile.keys(), scan.action_keys, jump.episode)
    column, frame = profile.robot.columns[action], jump.frame
    targets, reached, reach = actions[:, action], column.gain * states[:, profile.driven()[action]], 2 * column.lag + 2
    if is_action:
        leap, answers = targets[frame] - targets[frame - 1], reached[frame : frame + reach + 1] - reached[frame]
    else:
        leap, answers = (
            reached[frame] - reached[frame - 1],
            targets[frame - 1] - targets[max(0, frame - reach - 1) : frame],
        )
    return bool((answers * np.sign(leap)).max() > FOLLOWED * abs(leap))
