"""Scales values to about unit size, from statistics gathered in float64."""

from typing import Literal

import torch
from torch import Tensor, nn

SMALLEST_RANGE = 1e-6
ROUNDING = 4 * torch.finfo(torch.float32).eps


class Statistics:
    """The range, mean and deviation of rows that arrive in batches."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean = torch.zeros(shape, dtype=torch.float64)
        self.low, self.high = self.mean + torch.inf, self.mean - torch.inf
        self._squares = torch.zeros_like(self.mean)

    def add(self, values: Tensor) -> None:
        """`values` (..., *shape)."""
        rows = values.cpu().double().reshape(-1, *self.mean.shape)
        variance, mean = torch.var_mean(rows, dim=0, correction=0)
        share = len(rows) / (self.count + len(rows))
        self._squares += len(rows) * variance + self.count * share * (mean - self.mean).square()
        self.mean = self.mean.lerp(mean, share)
        self.count += len(rows)
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))

    @property
    def std(self) -> Tensor:
        return (self._squares / self.count).sqrt()


class Normalizer(nn.Module):
    center: Tensor
    spread: Tensor
    """0 for a constant column."""
    limit: Tensor
    """The largest normalised magnitude in the fitted data."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(shape))
        self.register_buffer("spread", torch.ones(shape))
        self.register_buffer("limit", torch.ones(()))

    def fit(self, statistics: Statistics, mode: Literal["min_max", "mean_std"]) -> None:
        low, high = statistics.low, statistics.high
        center, spread = (
            (statistics.mean, statistics.std) if mode == "mean_std" else ((high + low) / 2, (high - low) / 2)
        )
        constant = high - low <= SMALLEST_RANGE + ROUNDING * center.abs()
        self.center.copy_(center)
        self.spread.copy_(torch.where(constant, 0.0, spread))
        self.limit.copy_(torch.where(constant, 0.0, torch.maximum(high - center, center - low) / spread).max())

    def forward(self, values: Tensor) -> Tensor:
        """A constant column is centred but not scaled, so that a slightly different value later stays small."""
        return (values - self.center) / torch.where(self.spread == 0, 1.0, self.spread)

    def undo(self, normalized: Tensor) -> Tensor:
        """A constant column comes back as exactly that constant, whatever the network's error."""
        return normalized * self.spread + self.center
