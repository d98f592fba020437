"""Scales values to about unit size, from statistics gathered in float64."""

from typing import Literal

import torch
from torch import Tensor, nn

MIN_RANGE = 1e-6
ROUNDING = 4 * torch.finfo(torch.float32).eps
IGNORED = torch.finfo(torch.float32).max
QUANTILES = (0.01, 0.99)
MAX_KEPT_VALUES = 8_000_000


class Statistics:
    """The range, mean, deviation and quantiles of rows that arrive in batches."""

    def __init__(self, shape: tuple[int, ...], with_quantiles: bool = True) -> None:
        self.count, self._with_quantiles = 0, with_quantiles
        self.mean = torch.zeros(shape, dtype=torch.float64)
        self.low, self.high = self.mean + torch.inf, self.mean - torch.inf
        self._squares = torch.zeros_like(self.mean)
        self._kept = torch.empty(0, *shape)
        self._kept_share, self._generator = 1.0, torch.Generator().manual_seed(0)

    def add(self, values: Tensor) -> None:
        """`values` (..., *shape)."""
        rows = values.cpu().double().reshape(-1, *self.mean.shape)
        variance, mean = torch.var_mean(rows, dim=0, correction=0)
        share = len(rows) / (self.count + len(rows))
        self._squares += len(rows) * variance + self.count * share * (mean - self.mean).square()
        self.mean = self.mean.lerp(mean, share)
        self.count += len(rows)
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))
        if self._with_quantiles:
            self._sample_for_quantiles(rows)

    def _sample_for_quantiles(self, rows: Tensor) -> None:
        self._kept = torch.cat([self._kept, self._thinned(rows.float(), self._kept_share)])
        if self._kept.numel() > MAX_KEPT_VALUES:
            self._kept, self._kept_share = self._thinned(self._kept, 0.5), self._kept_share / 2

    def quantiles(self) -> Tensor:
        """(2, *shape): the 1st and 99th percentiles, of a random sample if the rows are very many."""
        return self._kept.double().quantile(torch.tensor(QUANTILES, dtype=torch.float64), dim=0)

    def _thinned(self, rows: Tensor, share: float) -> Tensor:
        return rows[torch.rand(len(rows), generator=self._generator) < share]

    @property
    def std(self) -> Tensor:
        return (self._squares / self.count).sqrt()


class Normalizer(nn.Module):
    center: Tensor
    spread: Tensor
    """0 for a constant column; `IGNORED` for a constant observation, whose later values count for nothing."""
    limit: Tensor
    """The largest normalised magnitude in the fitted data."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(shape))
        self.register_buffer("spread", torch.ones(shape))
        self.register_buffer("limit", torch.ones(()))

    def fit(self, statistics: Statistics, mode: Literal["min_max", "mean_std", "quantile"]) -> None:
        low, high = statistics.low, statistics.high
        center, spread = (high + low) / 2, (high - low) / 2
        # Rounding leaves a residue in proportion to the key's largest values, which in small units are small too.
        min_range = MIN_RANGE * torch.maximum(low.abs(), high.abs()).max().clamp(MIN_RANGE, 1)
        if mode == "mean_std":
            center, spread = statistics.mean, statistics.std
        elif mode == "quantile":
            lower, upper = statistics.quantiles()
            moves = upper - lower > min_range + ROUNDING * center.abs()  # a gripper may hardly ever
            center, spread = center.where(~moves, (upper + lower) / 2), spread.where(~moves, (upper - lower) / 2)
        constant = high - low <= min_range + ROUNDING * center.abs()
        self.center.copy_(center)
        self.spread.copy_(torch.where(constant, 0.0, spread))
        self.limit.copy_(torch.where(constant, 0.0, torch.maximum(high - center, center - low) / spread).max())

    def ignore_constants(self) -> None:
        """The network has learnt nothing about such a column, so any change in it would only disturb the rest."""
        self.spread.masked_fill_(self.spread == 0, IGNORED)

    def forward(self, values: Tensor) -> Tensor:
        """A constant column is centred but not scaled, unless it is ignored."""
        spread = torch.where(self.spread == 0, 1.0, self.spread)
        return (values - self.center) / torch.where(spread == IGNORED, torch.inf, spread)

    def undo(self, normalized: Tensor) -> Tensor:
        """A constant column comes back as exactly that constant, whatever the network's error."""
        return normalized * self.spread + self.center
