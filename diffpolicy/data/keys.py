"""What one key of a dataset holds."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from diffpolicy.registry import MODALITIES

OTHER = "other"


@dataclass(frozen=True)
class KeyInfo:
    """One frame of one key, as it is stored."""

    shape: tuple[int, ...]
    dtype: np.dtype
    declared_kind: str | None = field(default=None, repr=False)
    metres: float | None = field(default=None, repr=False)
    """In one unit of a depth image, where the data says."""

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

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
    def channels(self) -> int | None:
        """C, if these are numbers on a grid that is large enough to be an image."""
        is_grid = self.is_numeric and len(self.shape) in (2, 3) and min(self.image_shape[:2]) > 4
        return self.image_shape[-1] if is_grid else None

    @cached_property
    def kind(self) -> str:
        """The name of the modality that reads it, or `other` if none recognises it."""
        return self.declared_kind or _guess_kind(self, tuple(MODALITIES.names()))

    @property
    def modality(self) -> Any:
        """That modality's class, or None."""
        return None if self.kind == OTHER else MODALITIES[self.kind]


@lru_cache(maxsize=4096)
def _guess_kind(info: KeyInfo, kinds: tuple[str, ...]) -> str:
    by_priority = sorted(kinds, key=lambda kind: -MODALITIES[kind].priority)
    return next((kind for kind in by_priority if MODALITIES[kind].recognises(info)), OTHER)


TEXT = KeyInfo((), np.dtype(str))
