"""Depth maps, drawn as images so that they share the cameras' cache, augmentation and encoders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from diffpolicy.config.design import PolicyDesign, Shape
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.source import EpisodeSource
from diffpolicy.modalities.image import Image, channels_last
from diffpolicy.registry import MODALITIES
from diffpolicy.utils.errors import require

if TYPE_CHECKING:
    from torch import Tensor

MIN_SIDE = 10  # anything narrower is a list of points
PROBED_EPISODES = 16
FINE_BANDS = 8


@MODALITIES.register("depth")
class Depth(Image):
    """Sensors mark holes with 0, NaN or infinity. Nearly all other depths lie within `near_far`."""

    priority, dtype, inherited = -4, np.dtype(np.float32), ("near_far",)
    summary = "depth in the dataset's units, with 0 or NaN for holes"
    has_colour = False

    def __init__(self, key: str, design: PolicyDesign, shape: Shape, near_far: tuple[float, float]) -> None:
        self.near, self.far = near_far
        is_depth = len(shape) == 3 and shape[2] == 1 and self.near < self.far
        require(is_depth, f"As depth, '{key}' must be a one-channel camera, with near < far.")
        super().__init__(key, design, shape)

    @staticmethod
    def recognises(info: KeyInfo) -> bool:
        is_list = len(info.shape) == 2 and info.shape[1] < MIN_SIDE
        return info.channels == 1 and info.dtype not in (np.uint8, np.bool_) and not is_list

    @classmethod
    def describe(cls, source: EpisodeSource, key: str, episodes: Sequence[int], design: PolicyDesign) -> dict[str, Any]:
        probed = episodes[:: max(1, len(episodes) // PROBED_EPISODES)]
        places = [(e, source.episode_lengths[e] * third // 3) for e in probed for third in range(3)]
        values = np.concatenate([source.read(key, e, f, f + 1).ravel() for e, f in places])
        if values.dtype == np.uint16:  # its largest value is how some sensors say "too far"
            values = values[values < np.iinfo(np.uint16).max]
        values = values.astype(np.float32)
        values = values[np.isfinite(values) & (values != 0)]
        require(values.size, f"The depth images '{key}' hold no measured depth. Leave them out of data.obs_keys.")
        near, far = np.quantile(values, [0.001, 0.99]).tolist()
        return {"shape": source.keys[key].image_shape, "near_far": (near, far if far > near else near + abs(near))}

    @staticmethod
    def fault(frames: np.ndarray) -> str:
        return ""

    @staticmethod
    def preview(frame: np.ndarray, info: KeyInfo, low: float, high: float) -> np.ndarray:
        return (frame.reshape(info.image_shape).astype(np.float32) - low) / (high - low or 1)

    def read(self, source: EpisodeSource, episode: int, start: int, stop: int) -> np.ndarray:
        return channels_last(source.read(self.key, episode, start, stop).astype(np.float32), source.keys[self.key])

    def convert(self, given: np.ndarray, leading: Shape) -> np.ndarray:
        return given.astype(np.float32)

    @property
    def settings(self) -> object:
        return super().settings, self.near, self.far

    def prepare(self, values: Tensor) -> Tensor:
        """Three channels: the level, the same in finer bands, and where depth was measured."""
        import torch

        measured = values.isfinite() & (values != 0)
        level = ((torch.where(measured, values, self.far) - self.near) / (self.far - self.near)).clamp(0, 1)
        channels = torch.cat([level, (level * FINE_BANDS % 2 - 1).abs(), measured.to(level.dtype)], dim=-1)
        return super().prepare((255 * channels).round().to(torch.uint8))

    def example(self, random: np.random.Generator, leading: Shape) -> np.ndarray:
        depth = random.uniform(self.near, self.far, (*leading, *self.shape)).astype(np.float32)
        return np.where(random.random(depth.shape) < 0.05, np.float32("nan"), depth)
