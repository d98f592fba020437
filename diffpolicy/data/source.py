"""What every dataset reader provides."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

LARGEST_VECTOR = 1024
COLOUR_CHANNELS = (3, 4)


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
        """(H,W,C), whichever way round it is stored."""
        return (*self.shape[1:], self.shape[0]) if self.channels_first else self.shape

    @property
    def kind(self) -> str:
        """`vector`, `image`, or `other` for what no encoder reads."""
        if self.dtype.kind not in "biuf":
            return "other"
        if len(self.shape) == 3 and min(self.image_shape[:2]) > 4:
            channels = self.image_shape[-1]
            # One channel of anything but bytes is depth, not a grey picture.
            if channels in COLOUR_CHANNELS or (channels == 1 and self.dtype == np.uint8):
                return "image"
        if len(self.shape) == 2 and min(self.shape) > 4 and self.dtype == np.uint8:
            return "other"  # a picture or a mask without its channel axis
        return "vector" if 0 < math.prod(self.shape) <= LARGEST_VECTOR else "other"


class EpisodeSource(Protocol):
    """A dataset, read-only and lazy."""

    @property
    def path(self) -> Path: ...

    @property
    def keys(self) -> Mapping[str, KeyInfo]: ...

    @property
    def episode_lengths(self) -> Sequence[int]: ...

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        """Frames `start` to `stop` of an episode: (stop - start, *shape)."""
