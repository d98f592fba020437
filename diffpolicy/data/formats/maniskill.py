"""ManiSkill's `trajectory.h5`: a group `traj_<n>` for each episode, whose observations end with the final one."""

import re
from pathlib import Path
from typing import Any

from diffpolicy.data.columns import Columns, ColumnSource, episodes_and_unread, steps_in, without_final_row
from diffpolicy.data.io import hdf5
from diffpolicy.data.problems import attempt
from diffpolicy.data.source import EpisodeSource, frame_rate
from diffpolicy.utils.files import read_json

TRAJECTORY = re.compile(r"traj_\d+")
CALIBRATION = re.compile(r"obs/(sensor|camera)_param/.*")


def recognises(path: Path) -> bool:
    return hdf5.is_hdf5(path) and attempt(_holds_trajectories, path) is True


def open_source(path: Path) -> EpisodeSource:
    with hdf5.opened(path) as file:
        found = hdf5.open_groups(file, _columns)
    source = ColumnSource(path, "maniskill", *episodes_and_unread(found), _skip_reason)
    match attempt(read_json, path.with_suffix(".json")):
        case {"env_info": {"env_kwargs": {"sim_config": {"control_freq": rate}} | {"control_freq": rate}}}:
            source.fps = frame_rate(rate)
    if not any(key.startswith("obs") for key in source.keys):
        source.report(
            f"{path} has no observations, as ManiSkill's downloads have none. Add them with "
            "`python -m mani_skill.trajectory.replay_trajectory --save-traj --obs-mode state`, or another mode."
        )
    return source


def _holds_trajectories(path: Path) -> bool:
    with hdf5.opened(path) as file:
        if not len(file) or not all(map(TRAJECTORY.fullmatch, file)):
            return False
        first = file[next(iter(file))]
        return "actions" in first and any(name in first for name in ("env_states", "env_init_state", "terminated"))


def _columns(group: Any) -> Columns:
    columns = hdf5.columns_of(group)
    observed = {key: column for key, column in columns.items() if key.startswith(("obs", "env_states"))}
    return columns | without_final_row(observed, steps_in(columns))


def _skip_reason(key: str) -> str:
    return "a camera's calibration" if CALIBRATION.fullmatch(key) else "" if key.startswith("obs") else "not under obs"
