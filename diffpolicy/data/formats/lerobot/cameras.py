"""The cameras that are stored as videos."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from diffpolicy.data.columns import Column
from diffpolicy.data.formats.lerobot.clips import Clip, check_clips
from diffpolicy.data.formats.lerobot.depth_codes import in_depth_units
from diffpolicy.data.formats.lerobot.metadata import Metadata, as_int
from diffpolicy.data.formats.lerobot.rows import EPISODE_FILE, Rows, file_numbers, files_under, timestamps_of
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.io.frame_matching import match_frames
from diffpolicy.data.io.video import SUFFIXES, Video
from diffpolicy.data.problems import Cause, Fault, Problem

CHUNK_FOLDER = re.compile(r"chunk[_-]?\d+")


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
    lengths = {number: sum(len(part.rows) for part in parts) for number, parts in episodes.items()}
    times = {number: _row_times(parts, meta.fps) for number, parts in episodes.items() if clips}
    columns = {}
    for key, camera in clips.items():
        open_video = partial(Video, declared_depth=bool(meta.video_settings(key).get("is_depth_map")))
        uses = Counter(clip.path for clip in camera.values())
        videos = open_all(f"Opening {key}", open_video, list(uses))
        places, problems = check_clips(camera, lengths, list(on_disk[key].values()), videos, open_video)
        own: dict[int, Column | Problem] = {}
        for number, clip in camera.items():
            if number in places:
                own[number] = places[number][0].column(np.array(places[number][1]))
            elif isinstance(video := videos[clip.path], Video):
                own[number] = _column(video, clip, episodes[number], times[number], is_alone=uses[clip.path] == 1)
            else:
                own[number] = video
        own = {number: _with_problem(column, problems.get(camera[number].path)) for number, column in own.items()}
        columns[key] = in_depth_units(own, meta.video_settings(key))
    return columns


def _with_problem(column: Column | Problem, problem: Problem | None) -> Column | Problem:
    if isinstance(column, Column) and (isinstance(problem, Fault) or not column.problem):
        return replace(column, problem=problem)
    return column


def _find_clip(meta: Metadata, key: str, number: int, parts: Sequence[Rows], on_disk: Mapping[object, Path]) -> Clip:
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
        return Clip(path, 0, None)
    return Clip(path, meta.seconds(number, key, "from_timestamp"), meta.seconds(number, key, "to_timestamp"))


def _row_times(parts: Sequence[Rows], fps: float | None) -> np.ndarray | None:
    """Seconds into the episode."""
    if (times := timestamps_of(parts)) is not None:
        return times
    return np.concatenate([part.frames for part in parts]) / fps if fps else None


def _column(
    video: Video, clip: Clip, parts: Sequence[Rows], times: np.ndarray | None, is_alone: bool
) -> Column | Problem:
    count, table = sum(len(part.rows) for part in parts), parts[0].table
    if is_alone and len(video) == count:
        return video.column(np.arange(count))
    if clip.start is None and len(parts) == 1 and len(video) == table.rows:
        return video.column(parts[0].rows)
    if clip.start is None and count != table.rows:
        return Fault(f"Nothing says where the episode starts in {video.path}. Restore meta/episodes.", Cause.METADATA)
    return match_frames(video, clip.span(video), np.arange(count) * video.interval if times is None else times)
