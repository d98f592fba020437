"""Which frame of a video goes with each row of an episode. Every reader goes by this one rule."""

import numpy as np

from diffpolicy.data.columns import Column, camera_slack
from diffpolicy.data.io.video import Video, nearest
from diffpolicy.data.problems import Cause, Fault, Problem
from diffpolicy.data.source import rates_differ
from diffpolicy.utils.text import counted


def match_frames(video: Video, span: range, times: np.ndarray) -> Column:
    """For the rows at `times`, in seconds from the first of the episode's `span` of frames.

    Clocks are often off, so about as many frames as rows pair in order, unless the clocks explain the difference.
    Otherwise each row gets the nearest frame.
    """
    rows, count = len(times), len(span)
    if count == rows:
        return video.column(np.array(span))
    if not count:
        return video.column(np.zeros(rows, int), _fault(video, "ends before the episode starts"))
    shown = video.times[span] - video.times[span.start]
    if times[0] > shown[-1]:  # a wall clock
        times = times - times[0]
    slack = camera_slack(rows)
    if abs(count - rows) <= min(slack, abs(shown[-1] - times[-1]) / video.interval + 0.5):
        frames, is_missing = np.arange(rows).clip(max=count - 1), np.arange(rows) >= count
        spare, clocks = count - rows, _clocks(video, times)
    else:
        frames = nearest(shown, times)
        is_missing = np.abs(shown[frames] - times) > 0.75 * video.interval
        spare, clocks = count - 1 - int(frames[-1]), ""
        if spare * video.interval <= slack * _step(times):
            spare = 0

    problem: Problem | None = None
    if len(missing := np.flatnonzero(is_missing)):
        lacks = f"lacks {len(missing)} of the episode's {rows} frames, from frame {missing[0]} on"
        longest = np.diff(np.flatnonzero([True, *~is_missing, True])).max() - 1
        if longest > slack or video.is_cut_off:
            problem = _fault(video, lacks)
        else:
            cause = Cause.SHORT_VIDEO if longest > 1 else Cause.LENGTH
            problem = Problem(f"{video.path} {lacks}, so the nearest is repeated.{clocks}", cause)
    elif spare > 0:
        trimmed = f"has {counted(spare, 'frame')} past the last of the episode's {rows} rows. The excess is trimmed."
        problem = Problem(f"{video.path} {trimmed}{clocks}", Cause.LENGTH)
    return video.column(span.start + frames, problem)


def _step(times: np.ndarray) -> float:
    return float(np.median(np.diff(times))) if len(times) > 1 else np.inf


def _clocks(video: Video, times: np.ndarray) -> str:
    if len(times) < 2 or not rates_differ(1 / _step(times), 1 / video.interval):
        return ""
    return (
        f" The clocks disagree, at {1 / _step(times):.3g} Hz for the rows and {1 / video.interval:.3g} fps for the "
        "video, so the two are paired in order."
    )


def _fault(video: Video, what: str) -> Fault:
    return Fault(f"{video.path} {what}. Copy it again.", Cause.SHORT_VIDEO)
