"""Depth images as pictures, so that they share the cameras' cache, augmentation and encoders."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.source import EpisodeSource
from diffpolicy.modalities.image import fit_frames
from diffpolicy.utils.errors import require

PROBED_EPISODES = 16
FINE_BANDS = 8


def depth_picture(depth: Tensor, near: float, far: float) -> Tensor:
    """Depth (...,H,W,1) -> uint8 (...,H,W,3): its level, the same in finer bands, and where it was measured.

    Sensors mark holes with 0, NaN or infinity.
    """
    measured = depth.isfinite() & (depth != 0)
    level = ((torch.where(measured, depth, far) - near) / (far - near)).clamp(0, 1)
    bands = (level * FINE_BANDS % 2 - 1).abs()
    return (255 * torch.cat([level, bands, measured.to(level.dtype)], dim=-1)).round().to(torch.uint8)


def depth_range(source: EpisodeSource, key: str, episodes: Sequence[int]) -> tuple[float, float]:
    """Near and far: what nearly all measured depths lie between, in a sample of frames."""
    probed = episodes[:: max(1, len(episodes) // PROBED_EPISODES)]
    places = [(e, source.episode_lengths[e] * third // 3) for e in probed for third in range(3)]
    values = np.concatenate([source.read(key, e, f, f + 1).ravel() for e, f in places])
    if values.dtype == np.uint16:  # its largest value is how some sensors say "too far"
        values = values[values < np.iinfo(np.uint16).max]
    values = values.astype(np.float32)
    values = values[np.isfinite(values) & (values != 0)]
    require(values.size, f"The depth images '{key}' hold no measured depth. Leave them out of data.obs_keys.")
    near, far = np.quantile(values, [0.001, 0.99]).tolist()
    return near, far if far > near else near + abs(near)


class DepthReader:
    """Reads depth as `depth_picture` draws it, at training resolution."""

    dtype = np.dtype(np.uint8)

    def __init__(
        self,
        source: EpisodeSource,
        key: str,
        size: tuple[int, int] | None,
        keep_aspect: bool,
        near_far: tuple[float, float],
    ) -> None:
        self.source, self.key, self.stored = source, key, source.keys[key]
        self.shape = (*(size or self.stored.image_shape[:2]), 3)
        self.settings = size, keep_aspect, near_far

    def read(self, episode: int, start: int, stop: int) -> Tensor:
        """(stop - start, h, w, 3) uint8."""
        size, keep_aspect, near_far = self.settings
        depth = torch.from_numpy(self.source.read(self.key, episode, start, stop).astype(np.float32))
        picture = depth_picture(depth.reshape(-1, *self.stored.image_shape), *near_far)
        return fit_frames(picture, size, keep_aspect).movedim(1, -1).contiguous()
