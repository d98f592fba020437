"""Streams one camera's episode, and keeps only where it is black and where its image changes."""

import math
from collections.abc import Iterable, Iterator
from hashlib import shake_128
from typing import NamedTuple

import numpy as np
from PIL import Image

from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.pixels import pixel_scale
from diffpolicy.inspection.sampling import SafeReader, Span
from diffpolicy.modalities.image import channels_last

NUMBERS_PER_READ = 16_000_000
CELL_PIXELS, MIN_CELLS, MAX_CELLS = 8, 12, 32  # a cell averages a codec's noise away, and still shows a finger move
BORDER = 2  # cells, where an arm that enters the view appears from nowhere
LONG_HOLD = 8  # frames, beyond which a codec may redraw a still image at another quality
# In grey levels, of 255:
CODEC_NOISE, ABRUPT_CHANGE = 5, 10
BLACK_CELL, BLACK_PIXEL = 16, 64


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


def read_footage(reader: SafeReader, key: str, episode: int) -> Footage | None:
    """None if a frame cannot be read."""
    footage = summarise(_stream(reader, key, episode))
    return footage if len(footage.black) == reader.source.episode_lengths[episode] else None


def summarise(images: Iterable[Image.Image]) -> Footage:
    """Each is compared with the first of its hold, so that a slow movement adds up to a change."""
    holds: list[Hold] = []
    black = []
    held = previous = np.zeros(())
    for frame, image in enumerate(images):
        cells = _cells(image)
        black.append(cells.max() < BLACK_CELL and np.asarray(image).max() < BLACK_PIXEL)
        tolerance = ABRUPT_CHANGE if holds and holds[-1].frames > LONG_HOLD else CODEC_NOISE
        if holds and np.abs(cells - held).max() <= tolerance:
            holds[-1] = holds[-1]._replace(stop=frame + 1)
        else:
            change = np.abs(cells - previous) if holds else np.zeros_like(cells)
            holds.append(
                Hold(frame, frame + 1, float(change[BORDER:-BORDER, BORDER:-BORDER].max()), float(change.mean()))
            )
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


def _stream(reader: SafeReader, key: str, episode: int) -> Iterator[Image.Image]:
    length, info = reader.source.episode_lengths[episode], reader.source.keys[key]
    count = max(1, NUMBERS_PER_READ // math.prod(info.shape))
    for start in range(0, length, count):
        if (frames := reader.frames(key, Span(episode, start, min(start + count, length)))) is None:
            return
        yield from grey_images(frames, info)


def _cells(image: Image.Image) -> np.ndarray:
    size = [min(max(side // CELL_PIXELS, MIN_CELLS), MAX_CELLS) for side in image.size]
    return np.asarray(image.resize((size[0], size[1]), Image.Resampling.BOX), np.float32)
