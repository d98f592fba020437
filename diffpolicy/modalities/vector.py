"""Joint positions, poses and other short arrays. Transforms may reshape them, and they need no encoder of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from diffpolicy.config.design import PolicyDesign, Shape
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.source import EpisodeSource
from diffpolicy.modalities.modality import Modality
from diffpolicy.registry import MODALITIES

if TYPE_CHECKING:
    from torch import nn

    from diffpolicy.data.tables import MemoryTable

MAX_SIZE = 1024


@MODALITIES.register("vector")
class Vector(Modality):
    priority, group = -2, "vectors"

    def __init__(self, key: str, design: PolicyDesign, shape: Shape) -> None:
        super().__init__(key, design, shape)
        self._encoded_steps, self.steps = self.steps, design.policy.history_steps  # transforms read all

    @staticmethod
    def recognises(info: KeyInfo) -> bool:
        is_mask = info.channels == 1 and info.dtype == np.uint8
        return info.is_numeric and 0 < math.prod(info.shape) <= MAX_SIZE and not is_mask

    def table(self, source: EpisodeSource, episodes: Sequence[int], cache_dir: Path | None = None) -> MemoryTable:
        from diffpolicy.data.tables import MemoryTable

        return MemoryTable(np.concatenate([self.read(source, e, 0, source.episode_lengths[e]) for e in episodes]))

    def new_encoder(self) -> nn.Module:
        from diffpolicy.models.encoders.observation import Flatten

        return Flatten(self._encoded_steps, math.prod(self.shape))
