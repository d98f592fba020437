"""Keeps what was computed from weights alone, until they change."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class Memo:
    """It holds the weights' memory, so no other tensor can get their addresses."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._versioned = [weight for weight in weights if not weight.is_inference()]
        self._arrays = [weight.detach().numpy() for weight in weights]
        self._cached: tuple[object, Any] = None, None

    def get(self, key: object, compute: Callable[[], Any]) -> Any:
        """Computes anew for another `key` or other weights. First values show writes that no version counts."""
        stamp = key, [weight._version for weight in self._versioned], [array.item(0) for array in self._arrays]
        cached = self._cached
        if stamp != cached[0]:
            cached = self._cached = stamp, compute()
        return cached[1]
