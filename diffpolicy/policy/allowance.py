"""Stops a damaged config from building a model far larger than the weights beside it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffpolicy.errors import require

FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.arange}
SPARE_TENSORS, SPARE_NUMBERS = 2_000, 2**25


class Allowance(TorchFunctionMode):
    """Within this block, a thread may make twice the tensors and numbers in `weights`, and some to spare.

    The request that would pass either limit raises a UserError before it allocates. Building on the meta device
    first would not bound a loop over layers, and would require every component to work there.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._stored = sum(tensor.numel() for tensor in weights.values())
        self._tensors, self._numbers = 2 * len(weights) + SPARE_TENSORS, 2 * self._stored + SPARE_NUMBERS

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in FACTORIES:
            self._tensors -= 1
            self._numbers -= _size(func, args, kwargs)
            require(
                min(self._tensors, self._numbers) >= 0,
                f"it describes a far larger model than the {self._stored:,} numbers stored. Restore it from a copy.",
            )
        return func(*args, **kwargs)


def _size(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """How many numbers the call would make."""
    if func is torch.arange:
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1, 1, 1)[:3]
        return abs(int(stop - start)) // max(abs(int(step)), 1)
    shape = kwargs.get("size", args[0] if args and isinstance(args[0], Sequence) else args)
    return math.prod(shape)
