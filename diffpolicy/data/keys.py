"""What one key of a dataset holds."""

import math
from dataclasses import dataclass

import numpy as np

MAX_VECTOR_SIZE = 1024
COLOUR_CHANNELS = (3, 4)
POINT_CHANNELS = range(3, 10)
MIN_POINTS = 64


@dataclass(frozen=True)
class KeyInfo:
    """One frame of one key, as it is stored."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] <= 4 < self.shape[-1]

    @property
    def image_shape(self) -> tuple[int, ...]:
        """(H,W,C), whichever way round it is stored, and with or without a channel axis."""
        if len(self.shape) == 2:
            return (*self.shape, 1)
        return (*self.shape[1:], self.shape[0]) if self.channels_first else self.shape

    @property
    def kind(self) -> str:
        """`vector`, `image`, `depth`, `point_cloud`, `text`, or `other` for what no encoder reads."""
        if self.dtype.kind in "UT" and not self.shape:
            return "text"
        if self.dtype.kind not in "biuf":
            return "other"
        channels = self.image_shape[-1] if len(self.shape) in (2, 3) and min(self.image_shape[:2]) > 4 else None
        if channels in COLOUR_CHANNELS:
            return "image"
        if channels == 1 and self.dtype == np.uint8:  # without its channel axis, it may as well be a mask
            return "image" if len(self.shape) == 3 else "other"
        if math.prod(self.shape) <= MAX_VECTOR_SIZE:
            return "vector" if math.prod(self.shape) else "other"
        if len(self.shape) == 2 and self.shape[0] >= MIN_POINTS and self.shape[1] in POINT_CHANNELS:
            return "point_cloud" if self.dtype.kind == "f" else "other"
        return "depth" if channels == 1 and self.dtype.kind != "b" else "other"


TEXT = KeyInfo((), np.dtype(str))
