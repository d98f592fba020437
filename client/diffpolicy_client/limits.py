"""Holds actions to bounds and to a largest step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from diffpolicy_client.protocol import ACTION

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Limits:
    """Each limit is in the actions' own units: one number for all columns, or one for each."""

    def __init__(self, low: ArrayLike = -np.inf, high: ArrayLike = np.inf, max_step: ArrayLike = np.inf) -> None:
        self.low, self.high, self.max_step = (np.array(v, dtype=float, ndmin=1) for v in (low, high, max_step))
        self._binds = any(np.isfinite(values).any() for values in (self.low, self.high, self.max_step))

    def describe(self) -> dict[str, list[float]]:
        """The arguments that make these limits."""
        return {"low": self.low.tolist(), "high": self.high.tolist(), "max_step": self.max_step.tolist()}

    def relative_to(self, about: Mapping[str, Any]) -> Limits:
        """For the commands of a policy with this metadata, before its origin is added."""
        origin = np.array(about.get("origins", {}).get(ACTION, 0))
        return Limits(self.low - origin, self.high - origin, self.max_step)

    def check(self, action_dim: int) -> None:
        for name, values in self.describe().items():
            if np.shape(values) not in ((1,), (action_dim,)):
                raise ValueError(f"{name} has {np.size(values)} numbers. Give one, or one a column: {action_dim}.")
        if not ((self.low <= self.high) & (self.low < np.inf) & (self.high > -np.inf)).all():
            raise ValueError(f"No action lies between low {self.low.tolist()} and high {self.high.tolist()}.")
        if not (self.max_step > 0).all():
            raise ValueError(f"max_step is {self.max_step.tolist()}. Make it positive, or inf for a free column.")

    def hold(self, action: np.ndarray, last: np.ndarray) -> np.ndarray:
        """`action` (A,) within the limits. `last` is NaN where unknown. Where it is out of bounds, the bounds win."""
        if not self._binds:
            return action
        held = np.fmin(np.fmax(action, last - self.max_step), last + self.max_step)
        return held.clip(self.low, self.high).astype(action.dtype)
