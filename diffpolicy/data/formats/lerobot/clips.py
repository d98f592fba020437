"""Where each episode of a camera is in its video files. Merging datasets often leaves those records wrong."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from diffpolicy.data.columns import MAX_SLACK, MIN_SLACK
from diffpolicy.data.io.video import Video
from diffpolicy.data.problems import Cause, Fault, Problem, attempt
from diffpolicy.utils.text import counted, listed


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


def check_clips(
    clips: Mapping[int, Clip],
    lengths: Mapping[int, int],
    files: Sequence[Path],
    videos: Mapping[Path, Video | Problem],
    open_video: Callable[[Path], Video],
) -> tuple[dict[int, tuple[Video, range]], dict[Path, Problem]]:
    """Checks a camera's records against its `files`.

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
    found = "The times in meta/episodes do not fit the videos" + f", and no episode names {listed(unused)}" * bool(
        unused
    )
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
            return Fault(
                f"{found} Any of its episodes may be shifted: copy it again, or repair the times.", Cause.METADATA
            )
        return Problem(f"{found} If the loss is not at its end, later episodes are shifted by that.", Cause.METADATA)
    if any(end - start > MIN_SLACK * video.interval for (_, end), (start, _) in pairwise(times)):
        return Problem(
            f"Episodes share frames of {video.path}. Check meta/episodes, unless they should.", Cause.METADATA
        )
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
