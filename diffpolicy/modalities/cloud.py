"""Point clouds, from how they are stored to how the encoder takes them."""

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.source import EpisodeSource, View
from diffpolicy.utils.errors import require


def thin_cloud(clouds: Tensor, shape: tuple[int, int]) -> Tensor:
    """(..., P, C) -> (..., *shape): evenly spaced points, and their leading columns."""
    points, columns = shape
    return clouds[..., torch.arange(points, device=clouds.device) * clouds.shape[-2] // points, :columns]


class CloudReader:
    dtype = np.dtype(np.float32)
    settings = ()

    def __init__(self, source: EpisodeSource, key: str, shape: tuple[int, int]) -> None:
        self.source, self.key, self.stored, self.shape = source, key, source.keys[key], shape

    def read(self, episode: int, start: int, stop: int) -> Tensor:
        """(stop - start, *shape) float32."""
        values = self.source.read(self.key, episode, start, stop).astype(np.float32)
        finite = np.isfinite(values).all(axis=(1, 2))
        require(
            finite.all(),
            f"'{self.key}' has a NaN or an infinity at episode {View(self.source).label(episode)}, frame "
            f"{start + finite.argmin()}. Replace such points by copies of valid ones, or leave the episode out.",
        )
        return thin_cloud(torch.from_numpy(values), self.shape)
