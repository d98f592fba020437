"""Diffusion Policy's real-robot layout: `replay_buffer.zarr` beside `videos/<episode>/<camera>.mp4`."""

from functools import partial
from pathlib import Path

import numpy as np

from diffpolicy.data.columns import Column, ColumnSource, Episode
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.io.video import Video
from diffpolicy.data.io.zarr_source import ZarrSource
from diffpolicy.data.problems import Cause, Problem
from diffpolicy.data.source import EpisodeSource

MAX_REPEATS = 10
ROUNDING_SECONDS = 1e-4


def recognises(path: Path) -> bool:
    return (path / "replay_buffer.zarr").is_dir()


def open_source(path: Path) -> EpisodeSource:
    buffer = ZarrSource(path / "replay_buffer.zarr")
    fps, count = _control_rate(buffer), len(buffer.episode_lengths)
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
            columns.setdefault(f"camera_{camera}", _camera(video, length, fps) if isinstance(video, Video) else video)
        episodes.append(Episode(str(episode), columns))
    source = ColumnSource(path, "real_robot", episodes, {})
    source.fps = fps
    buffer.problems += source.problems
    source.problems = buffer.problems  # the same list, since the buffer adds to it later
    if not cameras and all(info.kind != "image" for info in buffer.keys.values()):
        source.report(f"{path / 'videos'} is missing or empty. Copy it, or train without cameras.", Cause.MISSING)
    return source


def _control_rate(buffer: ZarrSource) -> float | None:
    """From the first gap between timestamps, rounded because seconds since 1970 leave few digits for it."""
    episode = next((e for e, length in enumerate(buffer.episode_lengths) if length > 1), None)
    if episode is None or "timestamp" not in buffer.keys or buffer.keys["timestamp"].kind != "vector":
        return None
    first, second = buffer.read("timestamp", episode, 0, 2).reshape(2, -1)[:, 0].tolist()
    return round(1 / (second - first), 3) if 1e-4 < second - first < 100 else None


def _camera(video: Video, length: int, fps: float | None) -> Column | Problem:
    """Step i shows the first frame at or after i / fps. The last frame stands in for a few that are missing."""
    if fps is None:
        message = f"{video.path} has {len(video)} frames for {length} steps. Store 'timestamp' in float64 seconds."
        return video.column(np.arange(length)) if len(video) == length else Problem(message, Cause.LENGTH)
    frames = np.searchsorted(video.times, np.arange(length) / fps - ROUNDING_SECONDS)
    fault = None
    if (missing := int((frames == len(video)).sum())) > MAX_REPEATS:
        fault = video.fault(f"ends {missing} steps before the episode does")
    elif video.is_cut_off:
        fault = video.fault("is cut off")
    return video.column(frames.clip(max=len(video) - 1), fault)
