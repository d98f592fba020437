"""Joins the features of all observations into the denoiser's condition. Axes: B batch, T steps, F features."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.models.encoders.camera import CameraEncoder


class Flatten(nn.Module):
    def __init__(self, steps: int, features: int) -> None:
        super().__init__()
        self.steps, self.features = steps, features

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:2], -1)[:, -self.steps :]


class ObservationEncoder(nn.Module):
    """Features are joined step by step, oldest first, as in the original; then comes the MLP, if any."""

    def __init__(self, encoders: Mapping[str, Any], hidden_dims: Sequence[int]) -> None:
        super().__init__()
        self.by_key = dict(encoders)
        # Lists, since keys may hold dots. A shared encoder stands in them once.
        learnt = [encoder for encoder in dict.fromkeys(encoders.values()) if not isinstance(encoder, Flatten)]
        self.camera_encoders: Any = nn.ModuleList(e for e in learnt if isinstance(e, CameraEncoder))
        self.other_encoders = nn.ModuleList(e for e in learnt if not isinstance(e, CameraEncoder))
        widths = [sum(encoder.steps * encoder.features for encoder in encoders.values()), *hidden_dims]
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
        self.mlp = nn.Sequential(*layers[:-1])  # denoisers apply their own activation to the condition
        self.output_dim = widths[-1]

    def encode(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The features (B,T,F) of each of `inputs` that has an encoder."""
        return {key: encoder(inputs[key]) for key, encoder in self.by_key.items() if key in inputs}

    def forward(self, features: Mapping[str, Tensor]) -> Tensor:
        """Every key's features -> (B, `output_dim`)."""
        return self.mlp(self.join(features))

    def join(self, features: Mapping[str, Tensor]) -> Tensor:
        parts = [features[key] for key in self.by_key]
        steps = range(-max(part.shape[1] for part in parts), 0)
        return torch.cat([part[:, step] for step in steps for part in parts if -step <= part.shape[1]], -1)
