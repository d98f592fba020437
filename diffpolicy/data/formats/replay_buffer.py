"""Diffusion Policy's zarr replay buffer, alone or beside a real robot's videos; and UMI's, which has no actions."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from statistics import median_low

import numpy as np

from diffpolicy.data.columns import Column, Columns, ColumnSource, Episode
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.io.video import Video, match_frames
from diffpolicy.data.io.zarr_source import GROUP_MARKERS, ZarrSource
from diffpolicy.data.problems import Cause, Fault, Problem
from diffpolicy.data.selection import actions_by_name
from diffpolicy.data.source import EpisodeSource, joined_width
from diffpolicy.data.views import AliasedSource
from diffpolicy.utils.files import starts_with

OTHER_ZIP_FILES = (".npz", ".pt", ".pth", ".ckpt")
UMI_ACTION_PARTS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
UMI_EPISODE_POSES = re.compile(r"robot\d+_demo_(start|end)_pose")

ROUNDING_SECONDS = 1e-4


def recognises(path: Path) -> bool:
    if path.is_dir():
        is_group = path.suffix == ".zarr" or any((path / marker).exists() for marker in GROUP_MARKERS)
        return is_group or (path / "replay_buffer.zarr").is_dir()
    return path.suffix == ".zip" or (path.suffix not in OTHER_ZIP_FILES and starts_with(path, b"PK\x03\x04"))


def open_source(path: Path) -> EpisodeSource:
    if (path / "replay_buffer.zarr").is_dir():
        return _open_real_robot(path)
    source = ZarrSource(path)
    if path.name == "replay_buffer.zarr" and (path.parent / "videos").is_dir():
        message = f"The videos beside {path} are not read. To use them, give the folder {path.parent}."
        source.problems.append(Problem(message))
    robots = ([f"robot{robot}_{part}" for part in UMI_ACTION_PARTS] for robot in count())
    parts = [key for keys in takewhile(lambda keys: set(keys) <= set(source.keys), robots) for key in keys]
    return _as_umi(source, parts) if parts else source


def _as_umi(source: EpisodeSource, parts: Sequence[str]) -> EpisodeSource:
    """Where no action is stored, it is each gripper's position, rotation and width, as in UMI's own loader."""
    needs_action = not actions_by_name(source.keys) and all(source.keys[key].kind == "vector" for key in parts)
    umi = AliasedSource(source, {"action": "+".join(parts)} if needs_action else {})
    umi.format = "umi"
    umi.not_observed = {key: "the episode's start or end pose" for key in umi.keys if UMI_EPISODE_POSES.fullmatch(key)}
    if needs_action:
        umi.columns["action"] = [f"{key}[{n}]" for key in parts for n in range(joined_width(source, [key]))]
    return umi


def _open_real_robot(path: Path) -> EpisodeSource:
    """`replay_buffer.zarr`, beside `videos/<episode>/<camera>.mp4`."""
    buffer = ZarrSource(path / "replay_buffer.zarr")
    numbers = range(len(buffer.episode_lengths))
    rates = [_control_rate(buffer, episode) for episode in numbers]
    fps = median_low(filter(None, rates)) if any(rates) else None
    cameras = sorted({file.stem for file in path.glob("videos/[0-9]*/[!.]*.mp4")}, key=lambda name: name.zfill(9))
    files = {(e, camera): path / "videos" / str(e) / f"{camera}.mp4" for e in numbers for camera in cameras}
    videos = open_all("Opening videos", Video, list(files.values()))

    episodes = []
    for episode, length in enumerate(buffer.episode_lengths):
        columns: Columns = {
            key: Column(info, length, partial(buffer.read, key, episode), *buffer.origin(key, episode))
            for key, info in buffer.keys.items()
        }
        for camera in cameras:
            video = videos[files[episode, camera]]
            column = _camera(video, length, rates[episode] or fps) if isinstance(video, Video) else video
            columns.setdefault(f"camera_{camera}", column)
        episodes.append(Episode(str(episode), columns))
    source = ColumnSource(path, "real_robot", episodes, {})
    source.fps = fps
    buffer.problems += source.problems
    source.problems = buffer.problems  # the same list, since the buffer adds to it later
    if not cameras and all(info.kind != "image" for info in buffer.keys.values()):
        source.report(f"{path / 'videos'} is missing or empty. Copy it, or train without cameras.", Cause.MISSING)
    return source


def _control_rate(buffer: ZarrSource, episode: int) -> float | None:
    """From the usual gap between timestamps, rounded because seconds since 1970 leave few digits for it."""
    length = buffer.episode_lengths[episode]
    if length < 2 or "timestamp" not in buffer.keys or buffer.keys["timestamp"].kind != "vector":
        return None
    gap = float(np.median(np.diff(buffer.read("timestamp", episode, 0, length).reshape(length, -1)[:, 0])))
    return round(1 / gap, 3) if 1e-4 < gap < 100 else None


def _camera(video: Video, length: int, fps: float | None) -> Column | Problem:
    """Step i shows the first frame at or after i / fps, which is the nearest to half a frame later."""
    if fps is None:
        message = f"{video.path} has {len(video)} frames for {length} steps. Store 'timestamp' in float64 seconds."
        return video.column(np.arange(length)) if len(video) == length else Fault(message, Cause.LENGTH)
    return match_frames(video, range(len(video)), np.arange(length) / fps + video.interval / 2 - ROUNDING_SECONDS)
