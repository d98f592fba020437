"""Padding that differs between the samples of a batch, with masks that say what is real.

A mask is True where an entry is real, and covers the leading axes of its data: (B, T) for (B, T, A).
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from diffpolicy.core._checks import INTEGER_DTYPES, as_integer, pairs_by_axis
from diffpolicy.core.alignment import Side, width_before
from diffpolicy.core.modes import PaddingMode, canonical_mode, mode_for_axis, sequence_mode, source_indices
from diffpolicy.core.padding import (
    Fill,
    channels_last_format,
    check_copyable,
    checked_fill,
    fill_outside,
    pad_axes,
)


def window_indices(
    starts: Tensor, length: int, first: Tensor, stop: Tensor, mode: PaddingMode = "replicate"
) -> tuple[Tensor, Tensor]:
    """Row numbers for cutting padded windows out of episodes stored end to end: `rows[indices]`.

    Windows begin at `starts` (B,) and may overhang their episodes, rows [`first`, `stop`) (B,). Returns int64 indices
    and a mask, both (B, length). "constant" gives the nearest real row, to be overwritten through the mask.
    """
    length = as_integer(length, "length")
    for name, rows in (("starts", starts), ("first", first), ("stop", stop)):
        if rows.ndim != 1 or rows.shape != starts.shape or rows.dtype not in INTEGER_DTYPES:
            found = f"{name} is {rows.dtype} of shape {tuple(rows.shape)}"
            raise ValueError(f"starts, first and stop must be integer tensors of one shape (B,), but {found}.")
    # Only on the CPU, because looking would stall an accelerator.
    if starts.is_cpu and not torch.compiler.is_compiling() and (stop <= first).any():
        raise ValueError("A window's episode is empty (stop <= first). Leave empty episodes out.")

    first_B1 = first.long()[:, None]
    size_B1 = stop[:, None] - first_B1
    positions_BT = starts[:, None] - first_B1 + torch.arange(length, device=starts.device)
    sources_BT = source_indices(positions_BT, size_B1, sequence_mode(mode))
    return first_B1 + sources_BT, sources_BT == positions_BT


def pad_sequences(
    sequences: Sequence[Tensor],
    *,
    length: int | None = None,
    side: Side = "after",
    mode: PaddingMode = "constant",
    value: Fill = 0,
) -> tuple[Tensor, Tensor]:
    """Stack B sequences of shapes (T_i, ...) into (B, T, ...), and return that with a (B, T) mask.

    T is `length`, by default the longest T_i. `side`, `mode` and `value` are as in `pad_to_size`.
    """
    kinds = {(tuple(x.shape[1:]), x.dtype) for x in sequences}
    if len(kinds) != 1 or any(x.ndim == 0 for x in sequences):
        raise ValueError(f"Give one or more sequences that differ only in the length of axis 0; got {list(kinds)[:8]}.")
    mode = sequence_mode(mode)
    value = checked_fill(value, sequences[0].dtype, mode)
    sizes = [len(x) for x in sequences]
    length = max(sizes) if length is None else as_integer(length, "length", minimum=max(sizes))
    if mode != "constant" and length > 0:
        check_copyable(sequences[sizes.index(min(sizes))], 0, mode)

    rows = torch.cat(list(sequences))
    size_B1 = torch.tensor(sizes, device=rows.device)[:, None]
    before_B1 = torch.tensor([[width_before(length - size, side)] for size in sizes], device=rows.device)
    positions_BT = torch.arange(length, device=rows.device) - before_B1
    mask_BT = (positions_BT >= 0) & (positions_BT < size_B1)
    indices_BT = size_B1.cumsum(0) - size_B1 + source_indices(positions_BT, size_B1, mode)
    if mode != "constant":
        return rows[indices_BT], mask_BT
    rows = pad_axes(rows, {0: (0, 1)})  # a spare row, for when every sequence is empty
    return fill_outside(rows[indices_BT], _with_trailing_axes(mask_BT, rows.ndim + 1), value), mask_BT


def pad_per_sample(
    x: Tensor,
    widths: Mapping[int, tuple[int | Tensor, int | Tensor]],
    *,
    mode: PaddingMode = "constant",
    value: Fill = 0,
) -> tuple[Tensor, Tensor]:
    """Pad each sample of `x` (B, ...) by its own amounts, and return that with a mask up to the last padded axis.

    `widths` is {axis: (before, after)}, each an integer or a (B,) integer tensor. Samples that would come out
    shorter than the longest get more padding after.
    """
    mode = canonical_mode(mode)
    value = checked_fill(value, x.dtype, mode)
    pairs = pairs_by_axis(widths, x.ndim)
    if not pairs or -x.ndim in pairs:
        raise ValueError(f"widths must name one or more axes after axis 0, the batch; got {list(widths)}.")

    layout = channels_last_format(x)
    mask = torch.ones((), dtype=torch.bool, device=x.device)
    samples_B1 = torch.arange(len(x), device=x.device)[:, None]
    for axis, (before, after) in pairs.items():
        before_B = _per_sample_width(before, x)
        total_B = before_B + _per_sample_width(after, x)
        size = x.shape[axis]
        length = size + (int(total_B.max()) if len(total_B) else 0)
        if size == 0 and length > 0:
            x = pad_axes(x, {axis: (0, 1)}, mode=mode)  # something to index, or the mode's refusal

        positions_BT = torch.arange(length, device=x.device) - before_B[:, None]
        sources_BT = source_indices(positions_BT, x.shape[axis], mode_for_axis(mode, axis, pairs, x.ndim))
        x = x.movedim(axis, 1)[samples_B1, sources_BT].movedim(1, axis)
        is_data_BT = (positions_BT >= 0) & (positions_BT < size)
        mask = mask & _with_trailing_axes(is_data_BT, x.ndim).movedim(1, axis)

    if mode == "constant":
        x = fill_outside(x, mask, value)
    covered = x.ndim + max(pairs) + 1
    mask = mask.reshape(mask.shape[:covered]).expand(x.shape[:covered]).contiguous()
    return x.contiguous(memory_format=layout or torch.contiguous_format), mask


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the real entries of `values`, or 0 if there are none.

    `mask` is bool and covers the leading axes of `values`. The other entries may hold anything, even NaN,
    and get a gradient of zero. The mean of integers is float32.
    """
    if mask.dtype != torch.bool or mask.shape != values.shape[: mask.ndim]:
        found = f"{mask.dtype} of shape {tuple(mask.shape)}"
        raise ValueError(f"mask must be bool and match the leading axes of {tuple(values.shape)}, not {found}.")
    real_values = fill_outside(values, _with_trailing_axes(mask, values.ndim), 0)
    total = real_values.sum(dtype=torch.promote_types(values.dtype, torch.float32))  # half would overflow
    mean = total / (mask.sum() * math.prod(values.shape[mask.ndim :])).clamp(min=1)
    return mean.to(values.dtype) if values.is_floating_point() else mean


def _per_sample_width(width: int | Tensor, x: Tensor) -> Tensor:
    """One side's widths as int64: (B,), or (1,) if the samples share it."""
    if not isinstance(width, Tensor):
        return torch.full((1,), as_integer(width, "A padding width"), device=x.device)
    if width.dtype not in INTEGER_DTYPES or width.shape not in ((), (len(x),)):
        found = f"{width.dtype} of shape {tuple(width.shape)}"
        raise ValueError(f"Widths must be integers of shape ({len(x)},), got {found}. Round computed widths.")
    if (width < 0).any():
        raise ValueError(f"A padding width must be at least 0, got {int(width.min())}.")
    return width.to(x.device, torch.int64).reshape(-1)


def _with_trailing_axes(mask: Tensor, ndim: int) -> Tensor:
    return mask.reshape(mask.shape + (1,) * (ndim - mask.ndim))
