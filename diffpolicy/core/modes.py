"""The padding modes, each defined once: as the place that a position outside the data copies from."""

from collections.abc import Collection
from typing import Literal, get_args

import torch
from torch import Tensor

PaddingMode = Literal["constant", "replicate", "edge", "reflect", "symmetric", "circular", "auto"]

MODES: tuple[PaddingMode, ...] = get_args(PaddingMode)
_NAMES_ELSEWHERE = {"zeros": "constant", "wrap": "circular", "mirror": "reflect", "nearest": "replicate"}


def canonical_mode(mode: PaddingMode) -> PaddingMode:
    """Check a mode's name and resolve its alias."""
    if mode not in MODES:
        hint = f" Did you mean {_NAMES_ELSEWHERE[mode]!r}?" if str(mode) in _NAMES_ELSEWHERE else ""
        raise ValueError(f"Unknown padding mode {mode!r}. Choose from {', '.join(MODES)}.{hint}")
    return "replicate" if mode == "edge" else mode


def sequence_mode(mode: PaddingMode) -> PaddingMode:
    """`canonical_mode`, with "auto" resolved for an axis known to be time."""
    return "replicate" if mode == "auto" else canonical_mode(mode)


def mode_for_axis(mode: PaddingMode, axis: int, padded_axes: Collection[int], ndim: int) -> PaddingMode:
    """Resolve "auto": reflect along an image's height and width, replicate along anything else.

    A tensor counts as an image if it has four or more axes, or if both of its last two are padded.
    Axes are numbered from the end.
    """
    if mode != "auto":
        return mode
    is_image = ndim >= 4 or (-1 in padded_axes and -2 in padded_axes)
    return "reflect" if is_image and axis >= -2 else "replicate"


def source_indices(positions: Tensor, size: int | Tensor, mode: PaddingMode) -> Tensor:
    """Map positions on an endlessly padded axis to indices into its `size` real entries, which start at 0.

    A tensor `size` broadcasts against `positions`. Constant padding copies nothing, so it gets the nearest
    index for the caller to overwrite.
    """
    if mode == "circular":
        return positions % size
    if mode == "symmetric":
        phase = positions % (2 * size)
        return torch.minimum(phase, 2 * size - 1 - phase)
    if mode == "reflect":
        period = 2 * size - 2  # of which a lone entry has none: it reflects onto itself
        phase = positions % (period.clamp(min=1) if isinstance(period, Tensor) else max(period, 1))
        return torch.minimum(phase, period - phase)
    return positions.clamp(min=0).clamp(max=size - 1)
