"""Joins the features of all observations into the denoiser's condition. Axes: B batch, T steps, F features."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.models.encoders.camera import CameraEncoder

HEAT = "'s heat maps"


class Flatten(nn.Module):
    def __init__(self, steps: int, features: int) -> None:
        super().__init__()
        self.steps, self.features = steps, features

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:2], -1)[:, -self.steps :]


class ObservationMlp(nn.Module):
    """(B, widths[0]) -> (B, widths[-1]). The columns of an `instruction` also scale the inputs of every layer.

    As further columns alone, they are slow to teach a network which of the others matter to a task.
    """

    def __init__(self, widths: Sequence[int], instruction: range) -> None:
        super().__init__()
        self._instruction = slice(instruction.start, instruction.stop)
        self.layers = [nn.Linear(*pair) for pair in pairwise(widths)]
        for number, layer in enumerate(self.layers):
            self.add_module(str(2 * number), layer)  # as stored policies name them
        self.gates = nn.ModuleList(nn.Linear(len(instruction), x, bias=False) for x in widths[:-1] if instruction)
        for weight in self.gates.parameters():
            nn.init.zeros_(weight)

    def forward(self, joined: Tensor) -> Tensor:
        x = joined
        for number, layer in enumerate(self.layers):
            x = nn.functional.silu(x) if number else x  # denoisers apply their own activation to the last layer's
            x = layer(x * (1 + self.gates[number](joined[:, self._instruction])) if self.gates else x)
        return x


class ObservationEncoder(nn.Module):
    """Features are joined step by step, oldest first, as in the original; then comes the MLP, if any.

    `gating` is the key, if any, whose newest features are that MLP's instruction.
    """

    def __init__(self, encoders: Mapping[str, Any], hidden_dims: Sequence[int], gating: str = "") -> None:
        super().__init__()
        self.by_key = dict(encoders)
        # Lists, since keys may hold dots. A shared encoder stands in them once.
        learnt = [encoder for encoder in dict.fromkeys(encoders.values()) if not isinstance(encoder, Flatten)]
        self.camera_encoders: Any = nn.ModuleList(e for e in learnt if isinstance(e, CameraEncoder))
        self.other_encoders = nn.ModuleList(e for e in learnt if not isinstance(e, CameraEncoder))
        widths = [sum(encoder.steps * encoder.features for encoder in encoders.values()), *hidden_dims]
        instruction, stop = range(0), widths[0]
        for key, encoder in reversed(self.by_key.items()):
            instruction = range(stop - encoder.features, stop) if key == gating else instruction
            stop -= encoder.features
        self.mlp = ObservationMlp(widths, instruction)
        self.output_dim = widths[-1]

    def encode(self, inputs: Mapping[str, Tensor], heat_maps: Collection[str] = ()) -> dict[str, Tensor]:
        """The features (B,T,F) of each of `inputs` that has an encoder.

        The cameras in `heat_maps` also give their newest frame's `SpatialSoftmax.log_heat`, under `key + HEAT`.
        """
        features = {}
        for key, encoder in self.by_key.items():
            if key in inputs and key in heat_maps:
                features[key], features[key + HEAT] = encoder.with_heat_maps(inputs[key])
            elif key in inputs:
                features[key] = encoder(inputs[key])
        return features

    def forward(self, features: Mapping[str, Tensor]) -> Tensor:
        """Every key's features -> (B, `output_dim`)."""
        return self.mlp(self.join(features))

    def join(self, features: Mapping[str, Tensor]) -> Tensor:
        parts = [features[key] for key in self.by_key]
        steps = range(-max(part.shape[1] for part in parts), 0)
        return torch.cat([part[:, step] for step in steps for part in parts if -step <= part.shape[1]], -1)
