"""Stops a damaged config, or a slip in a setting, from building an enormous model."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from diffpolicy.utils.errors import require

FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.arange}
SPARE_TENSORS, SPARE_NUMBERS = 2_000, 2**25
MAX_TENSORS, MAX_NUMBERS = 10_000, 4_000_000_000


class SizeLimit(TorchFunctionMode):
    """Within this block, a thread may make so many tensors and numbers.

    The request that would pass either limit raises a UserError before it allocates. Building on the meta device
    first would not bound a loop over layers, and would require every component to work there.
    """

    def __init__(self, tensors: int, numbers: int, refusal: str) -> None:
        super().__init__()
        self._tensors, self._numbers, self._refusal = tensors, numbers, refusal

    @classmethod
    def beside(cls, weights: Mapping[str, Tensor]) -> Self:
        """For the model that is to take `weights`: twice as much as they are, and some to spare."""
        stored = sum(tensor.numel() for tensor in weights.values())
        refusal = f"it describes a far larger model than the {stored:,} numbers stored. Restore it from a copy."
        return cls(2 * len(weights) + SPARE_TENSORS, 2 * stored + SPARE_NUMBERS, refusal)

    @classmethod
    def for_training(cls) -> Self:
        refusal = (
            f"These settings make a model of over {MAX_NUMBERS:,} numbers or {MAX_TENSORS:,} tensors. "
            "Check the widths and depths under denoiser, encoder and policy.obs_mlp."
        )
        return cls(MAX_TENSORS, MAX_NUMBERS, refusal)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in FACTORIES:
            self._tensors -= 1
            self._numbers -= _size(func, args, kwargs)
            require(min(self._tensors, self._numbers) >= 0, self._refusal)
        return func(*args, **kwargs)


def _size(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """How many numbers the call would make."""
    if func is torch.arange:
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1, 1, 1)[:3]
        return abs(int(stop - start)) // max(abs(int(step)), 1)
    shape = kwargs.get("size", args[0] if args and isinstance(args[0], Sequence) else args)
    return math.prod(shape)
