"""Joins cameras, point clouds, vectors and text into the denoiser's condition."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.core import random_crop, random_shift
from diffpolicy.models.encoders.camera import CameraEncoder, StreamingEncoder, pixel_values
from diffpolicy.models.encoders.colour import jitter_colours
from diffpolicy.models.encoders.point_cloud import PointCloudEncoder

TEXT_FEATURES = 32


class ObservationEncoder(nn.Module):
    """Normalised vectors and clouds (B,T,...), embedded text and uint8 frames (B,T,3,H,W) -> (B, `output_dim`).

    Features are joined step by step, oldest first, as in the original; then comes the MLP, if any.
    """

    def __init__(
        self,
        vector_sizes: Mapping[str, int],
        cameras: Mapping[str, CameraEncoder],
        n_obs_steps: int,
        hidden_dims: Sequence[int],
        crop: tuple[int, int] | None,
        shift: int,
        *,
        colour_jitter: float = 0.0,
        depth_keys: Collection[str] = (),
        clouds: Mapping[str, PointCloudEncoder] | None = None,
        text_sizes: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.vector_keys, self.cameras = list(vector_sizes), dict(cameras)
        self.n_obs_steps, self.crop, self.shift = n_obs_steps, crop, shift
        # A list, since camera names may hold dots; a shared encoder stands in it once.
        self.camera_encoders = nn.ModuleList(dict.fromkeys(cameras.values()))
        joined = n_obs_steps * sum(vector_sizes.values()) + sum(e.steps * e.features for e in cameras.values())
        self.colour_jitter, self.depth_keys = colour_jitter, depth_keys
        self.clouds = dict(clouds or {})
        self.texts = {key: nn.Linear(size, TEXT_FEATURES) for key, size in (text_sizes or {}).items()}
        self.other_encoders = nn.ModuleList([*self.clouds.values(), *self.texts.values()])
        joined += n_obs_steps * sum(e.features for e in self.clouds.values()) + len(self.texts) * TEXT_FEATURES
        self.mlp = nn.Sequential()
        for inputs, outputs in pairwise([joined, *hidden_dims]):
            self.mlp.extend(nn.Sequential(nn.Linear(inputs, outputs), nn.SiLU()))
        if hidden_dims:
            self.mlp.pop(-1)  # denoisers apply their own activation to the condition
        self.output_dim = [joined, *hidden_dims][-1]

    @property
    def sensed_dim(self) -> int:
        """The features that `sense` gives for one step, in all."""
        return sum(e.features for e in self.cameras.values()) + sum(e.features for e in self.clouds.values())

    @property
    def streams(self) -> bool:
        return any(isinstance(encoder, StreamingEncoder) for encoder in self.camera_encoders)

    def forward(
        self,
        obs: Mapping[str, Tensor],
        generator: torch.Generator | None = None,
        streamed: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """A `generator` turns augmentation on. Camera features from `stream` take the place of frames."""
        return self.join(self.sense(obs, generator, streamed), obs)

    def sense(
        self,
        obs: Mapping[str, Tensor],
        generator: torch.Generator | None = None,
        streamed: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """The features (B,T,F) of each camera and point cloud."""
        cameras = streamed or {
            key: encoder(self.prepare(obs[key], generator, key in self.depth_keys))
            for key, encoder in self.cameras.items()
        }
        return {**cameras, **{key: encoder(obs[key]) for key, encoder in self.clouds.items()}}

    def join(self, sensed: Mapping[str, Tensor], obs: Mapping[str, Tensor]) -> Tensor:
        parts_BTF = [
            *sensed.values(),
            *(obs[key].reshape(*obs[key].shape[:2], -1) for key in self.vector_keys),
            # An embedding has unit length, and layers expect entries of unit size.
            *(layer(obs[key][:, -1:] * layer.in_features**0.5) for key, layer in self.texts.items()),
        ]
        steps = range(-self.n_obs_steps, 0)
        return self.mlp(torch.cat([p[:, step] for step in steps for p in parts_BTF if -step <= p.shape[1]], -1))

    def stream(
        self, frames: Mapping[str, Tensor], states: Mapping[str, Any]
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Each camera's newest frame (B,1,3,H,W) and last state -> its features and next state."""
        features, next_states = {}, {}
        for key, encoder in self.cameras.items():
            assert isinstance(encoder, StreamingEncoder)
            features[key], next_states[key] = encoder.stream(self.prepare(frames[key], None), states.get(key))
        return features, next_states

    def prepare(self, frames: Tensor, generator: torch.Generator | None, is_depth: bool = False) -> Tensor:
        """uint8 frames -> floats in [-1, 1], shifted, cropped and recoloured."""
        if generator and self.shift:
            frames = random_shift(frames, self.shift, generator)
        if self.crop and generator:
            frames = random_crop(frames, self.crop, generator)
        elif self.crop:
            top, left = ((size - kept) // 2 for size, kept in zip(frames.shape[-2:], self.crop, strict=True))
            frames = frames[..., top : top + self.crop[0], left : left + self.crop[1]]
        if generator and self.colour_jitter and not is_depth:
            return jitter_colours(pixel_values(frames), self.colour_jitter, generator)
        return pixel_values(frames)
