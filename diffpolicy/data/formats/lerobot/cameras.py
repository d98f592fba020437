"""Which video file each episode of a camera is in, and which of its frames goes with each row."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diffpolicy.data.columns import Column
from diffpolicy.data.formats.lerobot.depth_codes import in_depth_units
from diffpolicy.data.formats.lerobot.metadata import Metadata, as_int
from diffpolicy.data.formats.lerobot.rows import EPISODE_FILE, Rows, file_numbers, files_under, scalars_of
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.io.video import SUFFIXES, Video, nearest
from diffpolicy.data.problems import Cause, Problem

CHUNK_FOLDER = re.compile(r"chunk[_-]?\d+")


@dataclass(frozen=True)
class _Clip:
    """Where an episode is in a file. Without a `start`, it is where its rows are in their data file."""

    path: Path
    start: float | None
    end: float | None


def video_columns(
    meta: Metadata, episodes: Mapping[int, Sequence[Rows]], embedded: set[str]
) -> dict[str, dict[int, Column | Problem]]:
    """For each camera that is declared as video or has a folder of videos, less those `embedded` in the rows."""
    on_disk: dict[str, dict[object, Path]] = defaultdict(dict)
    for file in files_under(meta.root / "videos", SUFFIXES):
        folders = file.relative_to(meta.root / "videos").parts[:-1]
        if key := "/".join(folder for folder in folders if not CHUNK_FOLDER.fullmatch(folder)):
            named = EPISODE_FILE.fullmatch(file.stem)
            on_disk[key].setdefault(int(named[1]) if named else file_numbers(file), file)
    declared = [key for key, feature in meta.features.items() if feature.get("dtype") == "video"]
    clips = {
        key: {number: _find_clip(meta, key, number, parts, on_disk[key]) for number, parts in episodes.items()}
        for key in dict.fromkeys([*declared, *on_disk])
        if key not in embedded
    }
    uses = Counter(clip.path for camera in clips.values() for clip in camera.values())
    depth = {c.path for key in clips if meta.video_settings(key).get("is_depth_map") for c in clips[key].values()}
    videos = open_all("Opening videos", lambda path: Video(path, path in depth), list(uses))
    columns: dict[str, dict[int, Column | Problem]] = {key: {} for key in clips}
    for number, parts in episodes.items() if clips else ():
        times = _row_times(parts, meta.fps)
        for key, camera in clips.items():
            clip = camera[number]
            video = videos[clip.path]
            is_alone = uses[clip.path] == 1
            columns[key][number] = _column(video, clip, parts, times, is_alone) if isinstance(video, Video) else video
    return {key: in_depth_units(camera, meta.video_settings(key)) for key, camera in columns.items()}


def _find_clip(meta: Metadata, key: str, number: int, parts: Sequence[Rows], on_disk: Mapping[object, Path]) -> _Clip:
    data_file = parts[0].table.path
    stated = meta.file_numbers(number, f"videos/{key}")
    chunk, file = stated or file_numbers(data_file)
    has_own_file = not stated and EPISODE_FILE.fullmatch(data_file.stem)
    if has_own_file:
        chunk = number // (as_int(meta.info.get("chunks_size")) or 1000)
    numbers = {"episode_chunk": chunk, "chunk_index": chunk, "episode_file": file, "file_index": file}
    path = meta.fill("video_path", video_key=key, episode_index=number, **numbers)
    if not (path and path.exists()):
        fallback = path or meta.root / "videos" / re.sub(r"[^\w.-]", "_", key)[:200] / f"{data_file.stem}.mp4"
        path = on_disk.get(number) or on_disk.get((chunk, file)) or fallback
    if EPISODE_FILE.fullmatch(path.stem):
        return _Clip(path, 0, None)
    return _Clip(path, meta.seconds(number, key, "from_timestamp"), meta.seconds(number, key, "to_timestamp"))


def _row_times(parts: Sequence[Rows], fps: float | None) -> np.ndarray | None:
    """Seconds into the episode."""
    times = scalars_of(parts, "timestamp")
    if isinstance(times, np.ndarray) and np.isfinite(times).all() and (np.diff(times.astype(float)) > 0).all():
        return times.astype(float)
    return np.concatenate([part.frames for part in parts]) / fps if fps else None


def _column(
    video: Video, clip: _Clip, parts: Sequence[Rows], times: np.ndarray | None, is_alone: bool
) -> Column | Problem:
    """Frames pair with rows one to one where they are as many, since clocks are often off. Otherwise, by time."""
    count, table, half = sum(len(part.rows) for part in parts), parts[0].table, video.interval / 2
    if is_alone and len(video) == count:
        return video.column(np.arange(count))
    if clip.start is None and len(parts) == 1 and len(video) == table.rows:
        return video.column(parts[0].rows)
    if clip.start is None and count != table.rows:
        return Problem(f"Nothing says where the episode starts in {video.path}. Restore meta/episodes.", Cause.METADATA)

    start = clip.start or 0
    end = clip.end if clip.end is not None and clip.end > start else np.inf
    first, stop = np.searchsorted(video.times, [start - half, end - half])
    if stop - first == count:
        return video.column(np.arange(first, stop))
    if first == stop:
        fault = video.fault(f"ends at {video.times[-1]:.2f} s, before the episode starts")
        return video.column(np.zeros(count, int), fault)
    shown = video.times[first:stop] - video.times[first]
    times = np.arange(count) * video.interval if times is None else times
    if times[0] > shown[-1]:  # a wall clock
        times = times - times[0]
    frames = nearest(shown, times)
    off_by = np.abs(shown[frames] - times) / video.interval
    missing = np.flatnonzero(off_by > 0.75)
    problem: Problem | None = None
    if off_by.max() > (0.75 if video.is_cut_off else 1.5):
        problem = video.fault(f"lacks {len(missing)} of the episode's {count} frames, from frame {missing[0]} on")
    elif len(missing):
        message = f"{video.path} lacks frame {off_by.argmax()} of the episode, so its neighbour stands in."
        problem = Problem(message, Cause.SHORT_VIDEO)
    return video.column(first + frames, problem)
