"""Diffusion Policy's real-robot layout: `replay_buffer.zarr` beside `videos/<episode>/<camera>.mp4`."""

from functools import partial
from pathlib import Path
from statistics import median_low

import numpy as np

from diffpolicy.data.columns import Column, ColumnSource, Episode
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.io.frame_matching import match_frames
from diffpolicy.data.io.video import Video
from diffpolicy.data.io.zarr_source import ZarrSource
from diffpolicy.data.problems import Cause, Fault, Problem
from diffpolicy.data.source import EpisodeSource

ROUNDING_SECONDS = 1e-4


def recognises(path: Path) -> bool:
    return (path / "replay_buffer.zarr").is_dir()


def open_source(path: Path) -> EpisodeSource:
    buffer = ZarrSource(path / "replay_buffer.zarr")
    count = len(buffer.episode_lengths)
    rates = [_control_rate(buffer, episode) for episode in range(count)]
    fps = median_low(filter(None, rates)) if any(rates) else None
    cameras = sorted({file.stem for file in path.glob("videos/[0-9]*/[!.]*.mp4")}, key=lambda name: name.zfill(9))
    files = {(e, camera): path / "videos" / str(e) / f"{camera}.mp4" for e in range(count) for camera in cameras}
    videos = open_all("Opening videos", Video, list(files.values()))

    episodes = []
    for episode, length in enumerate(buffer.episode_lengths):
        columns: dict[str, Column | Problem] = {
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
