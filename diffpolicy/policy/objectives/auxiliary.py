"""An auxiliary loss: labels that only the dataset has teach the encoders what to look for."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from diffpolicy.data.windows import Observations
from diffpolicy.policy.normalizer import Normalizer

HIDDEN = 128


class AuxiliaryHead(nn.Module):
    def __init__(self, features: int, labels: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.normalizers = {key: Normalizer(shape) for key, shape in labels.items()}
        self.label_normalizers = nn.ModuleList(self.normalizers.values())
        size = sum(math.prod(shape) for shape in labels.values())
        self.layers = nn.Sequential(nn.Linear(features, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, size))

    def forward(self, sensed: Observations, vectors: Observations) -> Tensor:
        """The mean squared error of the newest labels in `vectors`, predicted from the newest features."""
        predicted = self.layers(torch.cat([features[:, -1] for features in sensed.values()], dim=-1))
        labels = [scale(vectors[key][:, -1]).reshape(len(predicted), -1) for key, scale in self.normalizers.items()]
        return (predicted - torch.cat(labels, dim=-1)).square().mean()
