"""Cuts a batch among processes and accumulation steps, so that the pieces' losses add up to the whole's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from diffpolicy.data.windows import Batch, Totals, Windows
from diffpolicy.policy import Policy
from diffpolicy.training.distributed import Team


@dataclass(frozen=True)
class Piece:
    batch: Batch
    first_row: int = 0
    whole_rows: int = 0
    totals: Totals | None = None
    """The denominators of the whole batch's loss. None if this is the whole batch."""


def read_pieces(windows: Windows, indices: Tensor, team: Team, accumulation: int, mask_padding: bool) -> list[Piece]:
    """This process's share of the batch at `indices`, in up to `accumulation` pieces."""
    if team.size == accumulation == 1:
        return [Piece(windows.batch(indices))]
    totals = windows.totals(indices, mask_padding)
    share = torch.arange(len(indices)).tensor_split(team.size)[team.rank]
    return [
        Piece(windows.batch(indices[rows], first_row=int(rows[0])), int(rows[0]), len(indices), totals)
        for rows in (share.tensor_split(min(accumulation, len(share))) if len(share) else ())
    ]


class Objective(nn.Module):
    """A policy's loss on a piece, as the `forward` that DistributedDataParallel needs."""

    def __init__(self, policy: Policy, noise_draws: int, mask_padding: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.policy, self._options = policy, (noise_draws, mask_padding, dtype)

    def forward(self, piece: Piece, generator: torch.Generator) -> Tensor:
        """Every piece of a batch needs `generator` in the same state."""
        if piece.totals is None:
            return self.policy.loss(piece.batch, generator, *self._options)
        with RowsOfTheWhole(generator, piece.first_row, len(piece.batch.actions), piece.whole_rows):
            return self.policy.loss(piece.batch, generator, *self._options, piece.totals)


class RowsOfTheWhole(TorchFunctionMode):
    """Makes each draw from `generator` for the whole batch, and returns the piece's rows of it.

    So a sample gets the same noise, timestep and augmentation however its batch is cut, and no component has to know.
    A draw is by row if its first axis is a multiple of the rows, each row's entries together. Any other draw is
    left alone, and so is the same in every piece.
    """

    def __init__(self, generator: torch.Generator, first_row: int, rows: int, whole_rows: int) -> None:
        super().__init__()
        self.generator, self.first_row, self.rows, self.whole_rows = generator, first_row, rows, whole_rows

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is not self.generator or func is torch.randperm:
            return func(*args, **kwargs)
        templates = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if templates:  # as in bernoulli(chances), randn_like(x) and x.uniform_()
            shape = tuple(max(templates, key=Tensor.dim).shape)
        else:
            args, kwargs = _size_by_name(args, kwargs)
            shape = tuple(kwargs["size"])
        if not shape or not shape[0] or shape[0] % self.rows:
            return func(*args, **kwargs)

        per_row = shape[0] // self.rows
        start, whole = self.first_row * per_row, self.whole_rows * per_row

        def widen(value: Any) -> Any:
            by_row = isinstance(value, Tensor) and value.dim() == len(shape) and len(value) == shape[0]
            return value[(torch.arange(whole) - start) % shape[0]] if by_row else value

        wide = {name: (whole, *shape[1:]) if name == "size" else widen(value) for name, value in kwargs.items()}
        drawn = func(*map(widen, args), **wide)[start : start + shape[0]]
        target = args[0] if func.__name__.endswith("_") and args else kwargs.get("out", kwargs.get("tensor"))
        return drawn if target is None else target.copy_(drawn)


def _size_by_name(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """`rand` and `randn` take nothing but a size, perhaps as separate numbers; `randint` and `normal` end with it."""
    if "size" in kwargs:
        return args, kwargs
    if isinstance(args[-1], Sequence):
        return args[:-1], kwargs | {"size": args[-1]}
    return (), kwargs | {"size": args}
