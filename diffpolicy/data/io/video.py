"""Exact frames from a video file, and the one rule for which of them goes with each row of an episode."""

from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.columns import Column, camera_slack
from diffpolicy.data.io.cursors import CursorPool
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Cause, DataError, Fault, Problem, check_file, reading
from diffpolicy.data.source import rates_differ
from diffpolicy.utils.errors import require
from diffpolicy.utils.parallel import THREADS
from diffpolicy.utils.text import counted

SUFFIXES = (".mp4", ".mkv", ".mov", ".webm", ".avi")
MAX_FRAMES_WITHOUT_SEEK = 32
# FFmpeg goes by content, and would otherwise follow a playlist to other files or to the network.
ONLY_PLAIN_FILES = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}


@cache
def _av() -> Any:
    """Only once there is a video: every format's module is imported to recognise a dataset."""
    return import_module("av")


class Video:
    """`times` has each frame's seconds since the first; `interval` is the usual step between them.

    A video of more than 8 bits is depth if it is grey or `declared_depth`, and gives its brightness values as stored.
    """

    def __init__(self, path: Path, declared_depth: bool = False) -> None:
        self.path = path
        check_file(path)
        with reading(path), _open(path) as container:
            require(container.streams.video, f"{path} has no video stream. Copy it again.")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                fix = "Unless it is damaged, upgrade av or convert it to H.264."
                raise DataError(
                    f"{path} has a codec that av {_av().__version__} cannot decode. {fix}", Cause.UNREADABLE
                )
            pixels = stream.codec_context.format
            is_deep = pixels is not None and 8 < pixels.components[0].bits <= 16 and not pixels.is_rgb
            is_depth = is_deep and (declared_depth or len(pixels.components) == 1)
            shape = stream.codec_context.height, stream.codec_context.width, 1 if is_depth else 3
            self.info = KeyInfo(shape, np.dtype(np.uint16 if is_depth else np.uint8))
            limits.check_array(path, 1, self.info)
            limits.check_limit(path, stream.frames, limits.MAX_FRAMES, "frames")
            self.ticks = _ticks_from_header(container, stream)
            self.is_cut_off = False
            if not len(self.ticks):
                with _open(path) as again:
                    packets = list(_packets(again))
                self.ticks = np.unique([tick for tick, _, is_shown in packets if is_shown])
                self.is_cut_off = len(packets) < stream.frames
            require(len(self.ticks) and all(shape), f"{path} holds no frames. Copy it again.")
            self.times = (self.ticks - self.ticks[0]) * float(stream.time_base)
            self.interval = float(np.median(np.diff(self.times)) if len(self) > 1 else 1 / (stream.guessed_rate or 30))

    def __len__(self) -> int:
        return len(self.ticks)

    def column(self, frames: np.ndarray, problem: Problem | None = None) -> Column:
        """An episode that shows these frames, by number."""
        location = sha256(frames.astype(np.int64).tobytes()).hexdigest()
        return Column(self.info, len(frames), lambda a, b: self.read(frames[a:b]), [self.path], location, problem)

    def read(self, frames: np.ndarray) -> np.ndarray:
        images = np.empty((len(frames), *self.info.shape), self.info.dtype)
        has_more = frames[-1] < len(self) - 1
        with reading(self.path), _decoders.borrow(self, frames[0], lambda: _Decoder(self), has_more) as decoder:
            for image, frame in zip(images, frames.tolist(), strict=True):
                image[:] = decoder.decode(frame).reshape(image.shape)
        return images


def _nearest(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each of `wanted`, the position of the closest of the sorted `values`."""
    after = np.searchsorted(values, wanted).clip(max=len(values) - 1)
    before = (after - 1).clip(min=0)
    return np.where(wanted - values[before] <= values[after] - wanted, before, after)


class _Decoder:
    def __init__(self, video: Video) -> None:
        self._video, self._container = video, _open(video.path)
        self._stream = self._container.streams.video[0]
        self._stream.codec_context.thread_count = 1  # episodes are decoded side by side instead
        self._frames = self._container.decode(self._stream)
        self._converter = _av().video.reformatter.VideoReformatter()
        self._position = -1
        self._frame: Any = None

    def reaches(self, position: int) -> bool:
        return self._position <= position <= self._position + MAX_FRAMES_WITHOUT_SEEK

    def close(self) -> None:
        self._frames.close()
        self._container.close()

    def decode(self, position: int) -> np.ndarray:
        if not self.reaches(position):
            self._seek(position)
        while self._position < position:
            self._step()
        video, frame = self._video, self._frame
        require(
            self._position == position and not frame.is_corrupt and (frame.height, frame.width) == video.info.shape[:2],
            f"Frame {position} of {video.path} is damaged or missing. Copy the file again.",
        )
        if video.info.dtype == np.uint8:
            return self._converter.reformat(frame, format="rgb24").to_ndarray()
        # A conversion would stretch the values to 16 bits.
        rows = np.frombuffer(frame.planes[0], ">u2" if frame.format.is_big_endian else "<u2")
        return rows.reshape(frame.height, -1)[:, : frame.width]

    def _seek(self, position: int) -> None:
        # A frame may depend on one before the nearest key frame, and then the first seek lands past it.
        for start in (position, max(0, position - MAX_FRAMES_WITHOUT_SEEK), 0):
            self._frames.close()
            self._container.seek(int(self._video.ticks[start]), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._step()
            if self._position <= position:
                return

    def _step(self) -> None:
        self._frame, ticks = next(self._frames, None), self._video.ticks
        self._position = len(ticks) if self._frame is None else int(_nearest(ticks, np.array(self._frame.pts)))


_decoders: CursorPool[_Decoder] = CursorPool(THREADS + 2)


def _open(path: Path) -> Any:
    # Before version 19, PyAV refuses tags that are not UTF-8 unless it is told otherwise. Since then it cannot be told.
    any_tags = {"metadata_errors": "ignore"} if int(_av().__version__.partition(".")[0]) < 19 else {}
    return _av().open(str(path.absolute()), container_options=ONLY_PLAIN_FILES, **any_tags)


def _packets(container: Any) -> Iterator[tuple[int, int, bool]]:
    """Each whole frame's time and duration in ticks, and whether it is shown, as far as the file goes."""
    try:
        for packet in container.demux(video=0):
            if packet.size and packet.pts is not None and not packet.is_corrupt:
                yield packet.pts, packet.duration, not packet.is_discard
    except _av().InvalidDataError:
        return


def _ticks_from_header(container: Any, stream: Any) -> np.ndarray:
    """Empty unless the last frames confirm a constant frame rate. This saves reading the whole file."""
    count, first, duration = stream.frames, stream.start_time, stream.duration
    if count and duration and first is not None and duration % count == 0:
        ticks = first + np.arange(count) * (duration // count)
        try:
            container.seek(int(ticks[-1]), stream=stream)
        except _av().FFmpegError:
            return np.array([])
        tail = sorted(_packets(container))
        if tail and tail == [(tick, duration // count, True) for tick in ticks[-len(tail) :].tolist()]:
            return ticks
    return np.array([])


def match_frames(video: Video, span: range, times: np.ndarray) -> Column:
    """For the rows at `times`, in seconds from the first of the episode's `span` of frames.

    Clocks are often off, so about as many frames as rows pair in order, unless the clocks explain the difference.
    Otherwise each row gets the nearest frame.
    """
    rows, count = len(times), len(span)
    if count == rows:
        return video.column(np.array(span))
    if not count:
        too_short = Fault(f"{video.path} ends before the episode starts. Copy it again.", Cause.SHORT_VIDEO)
        return video.column(np.zeros(rows, int), too_short)
    shown = video.times[span] - video.times[span.start]
    if times[0] > shown[-1]:  # a wall clock
        times = times - times[0]
    slack = camera_slack(rows)
    if abs(count - rows) <= min(slack, abs(shown[-1] - times[-1]) / video.interval + 0.5):
        frames, is_missing = np.arange(rows).clip(max=count - 1), np.arange(rows) >= count
        spare, clocks = count - rows, _clocks(video, times)
    else:
        frames = _nearest(shown, times)
        is_missing = np.abs(shown[frames] - times) > 0.75 * video.interval
        spare, clocks = count - 1 - int(frames[-1]), ""
        if spare * video.interval <= slack * _step(times):
            spare = 0

    problem: Problem | None = None
    if len(missing := np.flatnonzero(is_missing)):
        lacks = f"lacks {len(missing)} of the episode's {rows} frames, from frame {missing[0]} on"
        longest = np.diff(np.flatnonzero([True, *~is_missing, True])).max() - 1
        if longest > slack or video.is_cut_off:
            problem = Fault(f"{video.path} {lacks}. Copy it again.", Cause.SHORT_VIDEO)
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
