"""Tells a black, frozen or stalling camera from a still scene, by what the robot does meanwhile.

Of a video, only where it is black and where its image changes is kept.
A `path` is (frames, columns): the robot's state in one episode, with each column divided by its range.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import shake_128
from itertools import pairwise
from statistics import median_high, median_low
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.pixels import pixel_scale
from diffpolicy.data.source import EpisodeSource
from diffpolicy.inspection.sampling import SafeReader, Span, runs
from diffpolicy.modalities.image import channels_last
from diffpolicy.utils.parallel import in_parallel
from diffpolicy.utils.text import printable

NUMBERS_PER_READ = 16_000_000
CELL_PIXELS, MIN_CELLS, MAX_CELLS = 8, 12, 32  # a cell averages a codec's noise away, and still shows a finger move
BORDER = 2  # cells, where an arm that enters the view appears from nowhere
LONG_HOLD = 8  # frames, beyond which a codec may redraw a still image at another quality
# In grey levels, of 255:
CODEC_NOISE, ABRUPT_CHANGE = 5, 10
BLACK_CELL, BLACK_PIXEL = 16, 64
GOAL_IMAGE = re.compile(r"goal", re.IGNORECASE)
ASSUMED_FPS = 20
FREEZE_JUMP = 30  # grey levels
FULL_PACE, PACE_HOLDS = 0.6, 8  # a change of this share of the largest among so many next to it is no fade
MIN_SPEED = 0.05  # of a column's range in a second
MIN_TRAVEL = 0.1  # of a column's range, during a freeze
LONG_FREEZE_SECONDS, LONG_FREEZE_FACTOR = 2, 3  # of movement; and times that in the usual episode's longest hold
IN_VIEW = 0.8  # of the best column's share of travel during which the image changes
STALL_SECONDS, MIN_STALLED_SECONDS = 0.2, 0.5  # of one stall, and of an episode's together
MIN_JUDGED = 0.1  # of an episode's frames, to tell a rate from
SLOW_RATE = 2 / 3  # of the camera's usual rate
SLOW_HOLD = 1.5  # times the usual time between a slow camera's images, up to which it is not frozen


class Hold(NamedTuple):
    """Frames that show one image. A sound camera on a moving scene holds each for one frame."""

    start: int
    stop: int
    largest_change: float
    """Of a cell inside the border, from the frame before `start`."""
    mean_change: float

    @property
    def frames(self) -> int:
        return self.stop - self.start


class Footage(NamedTuple):
    holds: list[Hold]
    black: np.ndarray
    """(frames,) bool."""


def watch(reader: SafeReader, key: str, episodes: Sequence[int]) -> dict[int, Footage]:
    """Streams these episodes whole, and leaves out those with a frame that cannot be read."""
    lengths, info = reader.source.episode_lengths, reader.source.keys[key]
    count = max(1, NUMBERS_PER_READ // math.prod(info.shape))

    def images(episode: int) -> Iterator[Image.Image]:
        for start in range(0, lengths[episode], count):
            if (frames := reader.frames(key, Span(episode, start, min(start + count, lengths[episode])))) is None:
                return
            yield from grey_images(frames, info)

    read = in_parallel(f"Watching {printable(key)}", lambda episode: summarise(images(episode)), episodes)
    return {e: footage for e, footage in zip(episodes, read, strict=True) if len(footage.black) == lengths[e]}


def summarise(images: Iterable[Image.Image]) -> Footage:
    """Each is compared with the first of its hold, so that a slow movement adds up to a change."""
    holds: list[Hold] = []
    black = []
    held = previous = np.zeros((0, 0), np.float32)
    for frame, image in enumerate(images):
        across, down = (min(max(side // CELL_PIXELS, MIN_CELLS), MAX_CELLS) for side in image.size)
        cells = np.asarray(image.resize((across, down), Image.Resampling.BOX), np.float32)
        black.append(cells.max() < BLACK_CELL and np.asarray(image).max() < BLACK_PIXEL)
        tolerance = ABRUPT_CHANGE if holds and holds[-1].frames > LONG_HOLD else CODEC_NOISE
        if holds and np.abs(cells - held).max() <= tolerance:
            holds[-1] = holds[-1]._replace(stop=frame + 1)
        else:
            change = np.abs(cells - previous) if holds else np.zeros_like(cells)
            inner = change[BORDER:-BORDER, BORDER:-BORDER]
            holds.append(Hold(frame, frame + 1, float(inner.max()), float(change.mean())))
            held = cells
        previous = cells
    return Footage(holds, np.array(black, bool))


def grey_images(frames: np.ndarray, info: KeyInfo) -> Iterator[Image.Image]:
    """Of frames as they are stored. Depth has no grey levels, so it shows only whether a frame is repeated exactly."""
    if info.kind == "depth":
        size = MIN_CELLS, MIN_CELLS
        yield from (Image.frombytes("L", size, shake_128(frame.tobytes()).digest(MIN_CELLS**2)) for frame in frames)
        return
    if frames.dtype != np.uint8:
        frames = (frames * (255 / pixel_scale(frames))).clip(0, 255).astype(np.uint8)
    for frame in channels_last(frames, info):
        yield Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame).convert("L")


class CameraFault(NamedTuple):
    episode: int
    kind: Literal["black", "frozen", "stalling"]
    spans: list[range]
    is_serious: bool
    """Whether it spoils the episode, as a few dark frames at the start do not."""

    @property
    def frames(self) -> int:
        return sum(map(len, self.spans))


class Camera(NamedTuple):
    faults: list[CameraFault]
    rate: float | None
    """The share of the frames that are new while the scene moves, in the median episode; None if few moved enough."""


def frames_in_a_second(source: EpisodeSource) -> int:
    return max(8, round(source.fps or ASSUMED_FPS))


def check_camera(footage: Mapping[int, Footage], path_of: Callable[[int], np.ndarray], second: int) -> Camera:
    """`footage` and `path_of` go by episode. `second` is in frames."""
    in_view = _columns_in_view(footage, path_of, second)
    moving = {e: _moving(path_of(e)[:, in_view], second) for e in footage}
    usual_hold = median_low(max(_steps(hold, moving[e]) for hold in each.holds) for e, each in footage.items())
    too_long = max(LONG_FREEZE_SECONDS * second, LONG_FREEZE_FACTOR * usual_hold)
    judged = {e: list(_judged_holds(each, moving[e], second)) for e, each in footage.items()}
    rates = {}
    for episode, holds in judged.items():
        if (frames := sum(hold.frames for hold in holds)) >= max(second, MIN_JUDGED * len(moving[episode])):
            rates[episode] = len(holds) / frames
        elif _is_slide_show(footage[episode].holds, moving[episode], second):
            rates[episode] = 1 / max(hold.frames for hold in footage[episode].holds)
    usual_rate = median_high(rates.values()) if len(rates) > len(footage) / 2 else None
    usual_frames = SLOW_HOLD / usual_rate if usual_rate else 0

    faults = []
    for episode, (holds, black) in footage.items():
        # A camera that fails goes black at once. One that reaches into the dark fades.
        cuts = {0, *(hold.start for hold in holds if hold.largest_change > FREEZE_JUMP)}
        if dark := [span for span in runs(black) if span.start in cuts]:
            faults.append(CameraFault(episode, "black", dark, sum(map(len, dark)) >= min(second, len(black) / 2)))
        freezes = _freezes(holds, path_of(episode)[:, in_view], moving[episode], second, too_long)
        if frozen := [hold for hold in freezes if not black[hold.start] and hold.frames > usual_frames]:
            faults.append(CameraFault(episode, "frozen", [range(hold.start, hold.stop) for hold in frozen], True))
        repeats = [range(hold.start + 1, hold.stop) for hold in judged[episode] if hold.frames > 1]
        stalls = [span for span in repeats if len(span) >= max(2, STALL_SECONDS * second)]
        if rates.get(episode, 1) < SLOW_RATE * (usual_rate or 1):
            faults.append(CameraFault(episode, "stalling", repeats, usual_rate is not None))
        elif sum(len(span) + 1 for span in stalls) >= MIN_STALLED_SECONDS * second:
            faults.append(CameraFault(episode, "stalling", stalls, False))
    return Camera(faults, usual_rate)


def _columns_in_view(footage: Mapping[int, Footage], path_of: Callable[[int], np.ndarray], second: int) -> np.ndarray:
    """A camera on a parked arm's wrist is not frozen because the other arm moves."""
    travel, shown = np.zeros(()), np.zeros(())
    for episode, (holds, _) in footage.items():
        steps = np.abs(np.diff(path_of(episode), axis=0))
        is_live = np.repeat([hold.frames < second for hold in holds], [hold.frames for hold in holds])
        travel, shown = travel + steps.sum(axis=0), shown + steps[is_live[1:]].sum(axis=0)
    shares = shown / np.where(travel > 0, travel, np.inf)
    return np.asarray(shares >= IN_VIEW * shares.max(initial=0))


def _freezes(holds: Sequence[Hold], path: np.ndarray, moving: np.ndarray, second: int, too_long: int) -> Iterator[Hold]:
    """An arm that enters or leaves the view fades in or out. A freeze ends, or else begins, at full pace."""
    shortest = min(second, len(path))
    for n, hold in enumerate(holds):
        if hold.frames < shortest or _steps(hold, moving) < shortest / 2:
            continue
        edge = holds[n + 1 : n + 1 + PACE_HOLDS] or holds[-PACE_HOLDS:][::-1]
        pace = max(each.mean_change for each in edge)
        is_abrupt = edge[0].largest_change > FREEZE_JUMP and edge[0].mean_change > FULL_PACE * pace
        is_long = _steps(hold, moving) >= too_long or hold.frames > len(path) / 2
        if (is_abrupt or is_long) and np.ptp(path[hold.start : hold.stop], axis=0).max() > MIN_TRAVEL:
            yield hold


def _judged_holds(footage: Footage, moving: np.ndarray, second: int) -> Iterator[Hold]:
    """The short ones between two abrupt changes, while the robot moves: only there is a repeat the camera's fault."""
    for hold, following in pairwise(footage.holds):
        is_abrupt = min(hold.largest_change, following.largest_change) > ABRUPT_CHANGE
        is_moving = moving[hold.start : max(hold.stop - 1, hold.start + 1)].mean() > 0.5
        if is_abrupt and is_moving and hold.frames < second and not footage.black[hold.start]:
            yield hold


def _is_slide_show(holds: Sequence[Hold], moving: np.ndarray, second: int) -> bool:
    """Whether a moving robot is shown by a new and quite different image only about once a second, or less."""
    is_rare = 1 < len(holds) <= len(moving) / second + 2 and len(moving) > second
    return is_rare and moving.mean() > 0.5 and median_high(hold.largest_change for hold in holds[1:]) > ABRUPT_CHANGE


def _moving(path: np.ndarray, second: int) -> np.ndarray:
    """(frames - 1,) bool."""
    return np.asarray((np.abs(np.diff(path, axis=0)) > MIN_SPEED / second).any(axis=1))


def _steps(hold: Hold, moving: np.ndarray) -> int:
    """In how many of its steps the robot moves."""
    return int(moving[hold.start : hold.stop - 1].sum())
