"""Brings a camera's frames, as clients send them, to the size and layout that its policy works at."""

import numpy as np
import torch

from diffpolicy.core import resize
from diffpolicy.utils.errors import require

OPENPI_SIDE = 224
BLACK = 8  # with room for a client's compression


def fitted_frames(key: str, frames: np.ndarray, shape: tuple[int, ...], size: tuple[int, int]) -> np.ndarray:
    """One frame or a history -> (..., *size, C). `shape` is (H,W,C) as recorded. Others are left to be refused."""
    channels, sizes = shape[2], (shape[:2], size, (OPENPI_SIDE, OPENPI_SIDE))
    if frames.dtype != np.uint8:
        return frames
    if not (frames.shape[-3:-1] in sizes and frames.shape[-1] == channels):
        if frames.shape[-2:] not in sizes:
            return frames
        if frames.ndim > 2 and frames.shape[-3] == channels:
            frames = np.moveaxis(frames, -3, -1)
        elif channels == 1:
            frames = frames[..., None]
        else:
            return frames
    if frames.shape[-3:-1] not in sizes[:2]:
        frames = _without_bars(key, frames, shape)
    return resize(torch.from_numpy(frames.copy()).movedim(-1, -3), size).movedim(-3, -1).numpy()


def _without_bars(key: str, frames: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Undoes the padding of openpi's `resize_with_pad`."""
    ratio = max(shape[:2]) / OPENPI_SIDE
    height, width = (max(1, int(side / ratio)) for side in shape[:2])
    top, left = (OPENPI_SIDE - height) // 2, (OPENPI_SIDE - width) // 2
    picture = frames[..., top : top + height, left : left + width, :]
    require(
        int(frames.sum()) - int(picture.sum()) <= BLACK * (frames.size - picture.size),
        f"'{key}' is {OPENPI_SIDE} x {OPENPI_SIDE} without black bars, so it has been cropped or stretched. "
        f"Pad it as openpi's resize_with_pad does, or send it as it was recorded: {shape}.",
    )
    return picture
