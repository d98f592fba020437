"""The cameras that are stored as videos."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.data.columns import MAX_SLACK, MIN_SLACK, Column
from diffpolicy.data.formats.lerobot.metadata import Metadata, as_int
from diffpolicy.data.formats.lerobot.rows import EPISODE_FILE, Rows, file_numbers, files_under, scalars_of
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.io.video import SUFFIXES, Video, match_frames
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Cause, Fault, Problem, attempt
from diffpolicy.utils.text import counted, listed

CHUNK_FOLDER = re.compile(r"chunk[_-]?\d+")

CODES = 4096
NO_SCALE = "Its depth_min, depth_max, shift and use_log in meta/info.json give no scale. Restore them."


@dataclass(frozen=True)
class Clip:
    """Without a `start`, the episode is where its rows are in their data file."""

    path: Path
    start: float | None
    end: float | None

    def span(self, video: Video) -> range:
        start = self.start or 0
        end = self.end if self.end is not None and self.end > start else np.inf
        return range(*np.searchsorted(video.times, np.array([start, end]) - video.interval / 2))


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
        places, problems = _check_clips(camera, lengths, list(on_disk[key].values()), videos, open_video)
        own: dict[int, Column | Problem] = {}
        for number, clip in camera.items():
            if number in places:
                own[number] = places[number][0].column(np.array(places[number][1]))
            elif isinstance(video := videos[clip.path], Video):
                own[number] = _column(video, clip, episodes[number], times[number], is_alone=uses[clip.path] == 1)
            else:
                own[number] = video
            problem, column = problems.get(clip.path), own[number]
            if isinstance(column, Column) and (isinstance(problem, Fault) or not column.problem):
                own[number] = replace(column, problem=problem)
        columns[key] = _in_depth_units(own, meta.video_settings(key))
    return columns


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
    """Seconds into the episode, by its timestamps if they rise."""
    times = scalars_of(parts, "timestamp")
    if isinstance(times, np.ndarray) and np.isfinite(times).all() and (np.diff(times.astype(float)) > 0).all():
        return times.astype(float)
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


def _check_clips(
    clips: Mapping[int, Clip],
    lengths: Mapping[int, int],
    files: Sequence[Path],
    videos: Mapping[Path, Video | Problem],
    open_video: Callable[[Path], Video],
) -> tuple[dict[int, tuple[Video, range]], dict[Path, Problem]]:
    """Checks a camera's records against its `files`, since merging datasets often leaves them wrong.

    Returns the episodes' true places if those are others, and the problem of each named file that is in doubt.
    """
    timed = defaultdict(list)
    for clip in clips.values():
        if clip.start is not None and clip.end is not None and clip.end > clip.start:
            timed[clip.path].append((clip.start, clip.end))
    opened = [(video, sorted(times)) for path, times in timed.items() if isinstance(video := videos[path], Video)]
    problems = {video.path: problem for video, times in opened if (problem := _timing_problem(video, times))}
    if not problems:
        return {}, {}

    unused = sorted(set(files) - videos.keys())
    found = "The times in meta/episodes do not fit the videos"
    found += f", and no episode names {listed(unused)}" if unused else ""
    if places := _end_to_end(lengths, [videos.get(file) or attempt(open_video, file) for file in files]):
        remedy = "The episodes' lengths add up to each video's frames exactly, so they are read end to end."
        return places, dict.fromkeys(videos, Problem(f"{found}. {remedy}", Cause.METADATA))
    if unused:
        return {}, dict.fromkeys(videos, Fault(f"{found}. No frame can be trusted: repair the times.", Cause.METADATA))
    return {}, problems


def _timing_problem(video: Video, times: Sequence[tuple[float, float]]) -> Problem | None:
    """Of the episodes' starts and ends in one file. A loss at its end is reported with the episodes that it fails."""
    lacking = round((times[-1][1] - video.times[-1]) / video.interval) - 1
    is_alone = len(times) == 1 and times[0][0] < MAX_SLACK * video.interval
    if lacking > 0 and not (is_alone or video.is_cut_off):
        found = f"{video.path} ends {counted(lacking, 'frame')} sooner than meta/episodes says."
        if lacking > MAX_SLACK:
            doubt = "Any of its episodes may be shifted: copy it again, or repair the times."
            return Fault(f"{found} {doubt}", Cause.METADATA)
        return Problem(f"{found} If the loss is not at its end, later episodes are shifted by that.", Cause.METADATA)
    if any(end - start > MIN_SLACK * video.interval for (_, end), (start, _) in pairwise(times)):
        found = f"Episodes share frames of {video.path}."
        return Problem(f"{found} Check meta/episodes, unless they should.", Cause.METADATA)
    return None


def _end_to_end(lengths: Mapping[int, int], videos: Sequence[Video | Problem]) -> dict[int, tuple[Video, range]]:
    """Each episode's video and frames, if the episodes in order fill the videos in order, a frame to a row."""
    places, waiting = {}, sorted(lengths, reverse=True)
    for video in videos:
        if not isinstance(video, Video):
            return {}
        position = 0
        while waiting and position < len(video):
            number = waiting.pop()
            places[number] = video, range(position, position + lengths[number])
            position += lengths[number]
        if position != len(video):
            return {}
    return {} if waiting else places


def metres_per_unit(settings: Mapping[str, Any]) -> float | None:
    unit = settings.get("depth_unit", "mm" if "depth_min" in settings else None)
    return {"m": 1.0, "mm": 0.001}.get(str(unit))


def _in_depth_units(camera: dict[int, Column | Problem], settings: Mapping[str, Any]) -> dict[int, Column | Problem]:
    """In millimetres, or in metres if `depth_unit` says so. A camera without a scale stays as it is stored.

    Depth videos hold 12-bit codes, evenly spaced in depth or in its logarithm, and a robot sends the depth.
    """
    if "depth_min" not in settings:
        return camera
    depths = _depths(settings)

    def convert(column: Column | Problem) -> Column | Problem:
        if isinstance(column, Problem) or column.info.dtype != np.uint16:
            return column
        if depths is None:
            return Problem(NO_SCALE, Cause.METADATA)
        converted = column.map(partial(depths.take, mode="clip"), KeyInfo(column.info.shape, depths.dtype))
        return replace(converted, location=(column.location, sha256(depths.tobytes()).hexdigest()))

    return {number: convert(column) for number, column in camera.items()}


def _depths(settings: Mapping[str, Any]) -> np.ndarray | None:
    """The depth for each code."""
    match [settings.get(name) for name in ("use_log", "depth_min", "depth_max", "shift")]:
        case [True, float() | int() as near, float() | int() as far, float() | int() as shift] if -shift < near < far:
            metres = np.geomspace(near + shift, far + shift, CODES) - shift
        case [False, float() | int() as near, float() | int() as far, _] if near < far:
            metres = np.linspace(near, far, CODES)
        case _:
            return None
    metres[0] = 0  # a sensor's holes are clipped to the first code
    return (metres if settings.get("depth_unit") == "m" else 1000 * metres).astype(np.float32)
