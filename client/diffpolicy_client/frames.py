"""Shrinks camera frames (H,W,C) as the policy does, without torch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

THUMBNAIL = (12, 16)


def shrink(frame: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """uint8 to `size`, (height, width)."""
    return frame if frame.shape[:2] == tuple(size) else np.rint(_resample(frame, size)).astype(np.uint8)


def thumbnail(frame: np.ndarray) -> np.ndarray:
    """uint8 grey, RGB or RGBA -> float32 RGB of `THUMBNAIL` size."""
    lines = max(1, len(frame) // (4 * THUMBNAIL[0]))  # summed first, which is much quicker than filtering
    summed = frame[: len(frame) // lines * lines].reshape(-1, lines, *frame.shape[1:]).sum(1, dtype=np.uint16)
    small = _resample(summed, THUMBNAIL) / lines
    return small.repeat(3, axis=2) if frame.shape[2] == 1 else small[..., :3]


def _resample(frame: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Bilinear and antialiased. Unlike a matrix product, einsum starts no threads that would compete with torch's."""
    for length in size:
        pixels, weights = _filter(len(frame), length)
        frame = np.einsum("nt,ntwc->nwc", weights, frame.take(pixels, 0).astype(np.float32)).swapaxes(0, 1)
    return frame


@lru_cache(maxsize=64)
def _filter(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """Both (new, taps): the pixels that each new one is made of, and their weights."""
    centers, reach = (np.arange(new)[:, None] + 0.5) * old / new, max(old / new, 1)
    pixels = np.floor(centers - reach + 0.5).astype(int) + np.arange(int(np.ceil(2 * reach)))
    weights = (1 - np.abs(pixels + 0.5 - centers) / reach).clip(0) * (pixels >= 0) * (pixels < old)
    return pixels.clip(0, old - 1), (weights / weights.sum(1, keepdims=True)).astype(np.float32)
