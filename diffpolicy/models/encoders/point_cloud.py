"""A point-cloud encoder after DP3 (Ze et al., 2024): one MLP for every point, then the maximum over points."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class PointCloudEncoder(nn.Module):
    def __init__(self, steps: int, columns: int, channels: Sequence[int], features: int) -> None:
        super().__init__()
        self.steps, self.features = steps, features
        self.per_point = nn.Sequential()
        for inputs, outputs in pairwise([columns, *channels]):
            self.per_point.extend(nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU(True)))
        self.out = nn.Sequential(nn.Linear(channels[-1], features), nn.LayerNorm(features))

    def forward(self, clouds: Tensor) -> Tensor:
        """Normalised (B, T, points, columns) -> (B, T, `features`), whatever the points' order."""
        return self.out(self.per_point(clouds).max(dim=-2).values)
