"""Pad to a target size, in a way that can be undone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from diffpolicy.core._checks import as_integers, from_end
from diffpolicy.core.modes import PaddingMode
from diffpolicy.core.padding import Fill, pad_axes

Side = Literal["after", "before", "both"]


@dataclass(frozen=True)
class Padding:
    """What was added to a tensor. Every field has one entry for each padded axis."""

    axes: tuple[int, ...]
    original_size: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    def undo(self, y: Tensor) -> Tensor:
        """Return a view of `y` without the padding. Its other axes may have changed since."""
        axes = from_end(self.axes, y.ndim)
        for axis, size, before, after in zip(axes, self.original_size, self.before, self.after, strict=True):
            if y.shape[axis] != before + size + after:
                raise ValueError(f"Axis {axis} was padded to {before + size + after} entries, not {y.shape[axis]}.")
            y = y.narrow(axis, before, size) if before or after else y
        return y

    def to_padded(self, points: Tensor) -> Tensor:
        """Map (..., len(axes)) coordinates into the padded tensor: for an image, (row, column)."""
        return points + self._offset(points)

    def to_original(self, points: Tensor) -> Tensor:
        """The inverse of `to_padded`. Points in the padding land outside the original's bounds."""
        return points - self._offset(points)

    def _offset(self, points: Tensor) -> Tensor:
        if points.shape[-1:] != (len(self.axes),):
            raise ValueError(f"points must have shape (..., {len(self.axes)}), got {tuple(points.shape)}.")
        return torch.tensor(self.before, device=points.device)


def pad_to_size(
    x: Tensor,
    size: int | Sequence[int],
    *,
    axes: int | Sequence[int] | None = None,
    side: Side = "after",
    mode: PaddingMode = "constant",
    value: Fill = 0,
) -> tuple[Tensor, Padding]:
    """Pad `axes` of `x` up to `size`, and return the result with a record that undoes it.

    `axes` are by default the last `len(size)`; for a single size, the last two (or a 1-D tensor's only one).
    `side="both"` centres the data, and puts an odd entry after it.
    """
    axes = _choose_axes(x, axes, size)
    original_size = tuple(x.shape[axis] for axis in axes)
    widths = {}
    for axis, current, target in zip(axes, original_size, as_integers(size, len(axes), "size"), strict=True):
        if target < current:
            raise ValueError(f"Axis {axis} has {current} entries, so padding cannot bring it to {target}. Crop first.")
        before = width_before(target - current, side)
        widths[axis] = before, target - current - before

    befores, afters = (tuple(pair[end] for pair in widths.values()) for end in (0, 1))
    return pad_axes(x, widths, mode=mode, value=value), Padding(axes, original_size, befores, afters)


def pad_to_multiple(
    x: Tensor,
    multiple: int | Sequence[int],
    *,
    axes: int | Sequence[int] | None = None,
    side: Side = "after",
    mode: PaddingMode = "constant",
    value: Fill = 0,
) -> tuple[Tensor, Padding]:
    """Like `pad_to_size`, up to the next multiple: (..., 478, 632) at 32 becomes (..., 480, 640)."""
    axes = _choose_axes(x, axes, multiple)
    multiples = as_integers(multiple, len(axes), "multiple", minimum=1)
    size = [(x.shape[axis] + step - 1) // step * step for axis, step in zip(axes, multiples, strict=True)]
    return pad_to_size(x, size, axes=axes, side=side, mode=mode, value=value)


def align(
    tensors: Sequence[Tensor],
    *,
    axes: int | Sequence[int] | None = None,
    side: Side = "after",
    mode: PaddingMode = "constant",
    value: Fill = 0,
) -> list[Tensor]:
    """Pad tensors of one rank to the largest size that any has on each of `axes` (by default, all)."""
    if len(tensors) == 0:
        return []
    if any(x.ndim != tensors[0].ndim for x in tensors):
        shapes = [tuple(x.shape) for x in tensors]
        raise ValueError(f"Cannot align shapes {shapes}, whose ranks differ. Add the missing axes first.")
    if axes is None:
        axes = range(tensors[0].ndim)
    axes = _choose_axes(tensors[0], axes)
    size = [max([x.shape[axis] for x in tensors]) for axis in axes]
    return [pad_to_size(x, size, axes=axes, side=side, mode=mode, value=value)[0] for x in tensors]


def width_before(total: int, side: Side) -> int:
    """How much of `total` padding goes before the data."""
    if side not in ("after", "before", "both"):
        raise ValueError(f"side must be 'after', 'before' or 'both', got {side!r}.")
    return {"after": 0, "before": total, "both": total // 2}[side]


def _choose_axes(x: Tensor, axes: int | Sequence[int] | None, target: int | Sequence[int] = ()) -> tuple[int, ...]:
    if axes is None:
        count = len(target) if isinstance(target, Sequence) else min(x.ndim, 2)
        axes = range(-count, 0)
    chosen = tuple(axes) if isinstance(axes, Sequence) else (axes,)
    from_end(chosen, x.ndim)  # only as a check: `undo` should count from the end that the caller did
    return chosen
