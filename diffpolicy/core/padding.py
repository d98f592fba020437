"""Pad a tensor by named sides or by numbered axes."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from diffpolicy.core._checks import INTEGER_DTYPES, as_fill, as_integer, pairs_by_axis
from diffpolicy.core.modes import PaddingMode, canonical_mode, mode_for_axis, source_indices

Fill = complex | Tensor  # to a type checker, `complex` includes bool, int and float
Widths = dict[int, tuple[int, int]]  # {axis numbered from the end: (before, after)}, already checked

SIDES = {-1: ("left", "right"), -2: ("top", "bottom"), -3: ("front", "back")}
_KERNEL_MODES = ("constant", "replicate", "reflect", "circular")
_IMAGE_KERNELS: dict[str, Callable[..., Tensor]] = {  # where F.pad ends up on a CPU
    "replicate": torch._C._nn.replication_pad2d,  # type: ignore[attr-defined]
    "reflect": torch._C._nn.reflection_pad2d,  # type: ignore[attr-defined]
    "circular": lambda x, widths: torch._C._nn.pad(x, widths, "circular"),
}
_FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_KERNEL_DTYPES = (*_FLOAT_DTYPES, *INTEGER_DTYPES, torch.complex64, torch.complex128)


def pad(
    x: Tensor,
    *,
    left: int = 0,
    right: int = 0,
    top: int = 0,
    bottom: int = 0,
    front: int = 0,
    back: int = 0,
    mode: PaddingMode = "constant",
    value: Fill = 0,
) -> Tensor:
    """Pad the named sides of `x`, giving a new tensor of the same dtype, device and layout.

    In (..., D, H, W), `left` and `right` pad W, `top` and `bottom` H, and `front` and `back` D. The modes are
    NumPy's. "constant" fills with `value`: a number, or a tensor that broadcasts to the result.
    """
    # The general checks take as long as padding a small image does, so plain image padding skips them.
    if (
        type(left) is type(right) is type(top) is type(bottom) is type(front) is type(back) is type(value) is int
        and not (front or back or value)
        and left | right | top | bottom >= 0
        and x.is_contiguous()
    ):
        if mode == "constant" and x.ndim >= 2:
            return torch.constant_pad_nd(x, (left, right, top, bottom))
        if (kernel := _IMAGE_KERNELS.get(mode)) and x.is_cpu and (dtype := x.dtype) in _KERNEL_DTYPES:
            shape = x.shape
            if 2 < len(shape) < 5 and shape[-3] and left < shape[-1] > right and top < shape[-2] > bottom:
                padded = kernel(x, (left, right, top, bottom))
                return padded if padded.dtype is dtype else padded.to(dtype)
    return _pad(x, side_widths(x, left, right, top, bottom, front, back), mode, value)


def pad_axes(
    x: Tensor, widths: Mapping[int, tuple[int, int]], *, mode: PaddingMode = "constant", value: Fill = 0
) -> Tensor:
    """Like `pad`, for any axes: `widths` is {axis: (before, after)}."""
    checked = {
        axis: (as_integer(before, "A padding width"), as_integer(after, "A padding width"))
        for axis, (before, after) in pairs_by_axis(widths, x.ndim).items()
    }
    return _pad(x, checked, mode, value)


def side_widths(x: Tensor, left: int, right: int, top: int, bottom: int, front: int, back: int) -> Widths:
    """Check the widths of the named sides, and keep those of the axes that grow."""
    widths = {}
    for axis, before, after in ((-1, left, right), (-2, top, bottom), (-3, front, back)):
        before_name, after_name = SIDES[axis]
        before, after = as_integer(before, before_name), as_integer(after, after_name)
        if before or after:
            if x.ndim < -axis:
                raise ValueError(f"{before_name} and {after_name} pad axis {axis}, which shape {tuple(x.shape)} lacks.")
            widths[axis] = before, after
    return widths


def checked_fill(value: Fill, dtype: torch.dtype, mode: PaddingMode) -> Fill:
    """Check a fill value against the dtype that must hold it and the mode that must read it."""
    if mode != "constant" and (isinstance(value, Tensor) or value != 0):
        raise ValueError(f"mode={mode!r} copies from the data and ignores value. Use mode='constant'.")
    return as_fill(value, dtype)


def fill_outside(x: Tensor, is_data: Tensor, value: Fill) -> Tensor:
    """Put a checked `value` wherever `is_data`, which broadcasts to `x`, is False."""
    if not isinstance(value, Tensor):
        return torch.where(is_data, x, x.new_full((), value))
    sizes = zip(reversed(value.shape), reversed(x.shape), strict=False)
    if value.ndim > x.ndim or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(f"value {tuple(value.shape)} does not broadcast to the padded shape {tuple(x.shape)}.")
    return torch.where(is_data, x, value.to(x.device))


def check_copyable(x: Tensor, axis: int, mode: PaddingMode) -> None:
    if x.shape[axis] == 0:
        raise ValueError(f"Axis {axis} of {tuple(x.shape)} is empty, so {mode!r} has nothing to copy. Use 'constant'.")


def channels_last_format(x: Tensor) -> torch.memory_format | None:
    """The channels-last format that `x`, or the tensor it was cut from, is stored in; else None."""
    if x.ndim in (4, 5) and x.stride(1) == 1 and not x.is_contiguous():
        return torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return None


def _pad(x: Tensor, widths: Widths, mode: PaddingMode, value: Fill) -> Tensor:
    mode = canonical_mode(mode)
    value = checked_fill(value, x.dtype, mode)
    if not widths:
        return x.clone()

    layout = channels_last_format(x)
    if mode == "constant":
        padded = _pad_constant(x, widths, value)
    elif mode == "auto":
        padded = x
        for axis, pair in widths.items():
            padded = _pad_by_copying(padded, {axis: pair}, mode_for_axis(mode, axis, widths, x.ndim))
    elif mode == "circular" and layout and min(widths) > 1 - x.ndim and x.numel() > 0:
        padded = _wrap_channels_last(x, widths)
    else:
        padded = _pad_by_copying(x, widths, mode)
    return padded.contiguous(memory_format=layout) if layout else padded


def _pad_constant(x: Tensor, widths: Widths, value: Fill) -> Tensor:
    flat_widths = _in_torch_order(widths, -min(widths))
    if not isinstance(value, Tensor):
        # F.pad would pass the value through a double, losing large integers and complex numbers.
        return torch.constant_pad_nd(x, flat_widths, value)
    is_data = torch.constant_pad_nd(torch.ones_like(x, dtype=torch.bool), flat_widths)
    return fill_outside(torch.constant_pad_nd(x, flat_widths), is_data, value)


def _wrap_channels_last(x: Tensor, widths: Widths) -> Tensor:
    """Circular padding of the axes after the channels. Torch's would change the layout, so hide it.

    In storage order, a line of W pixels is one axis of W * C entries, and wraps just as well.
    """
    channels = x.shape[1]
    left, right = widths.get(-1, (0, 0))
    lines = x.movedim(1, -1).flatten(-2)
    padded = _pad_by_copying(lines, widths | {-1: (left * channels, right * channels)}, "circular")
    return padded.unflatten(-1, (-1, channels)).movedim(-1, 1)


def _pad_by_copying(x: Tensor, widths: Widths, mode: PaddingMode) -> Tensor:
    if _has_kernel(x, widths, mode):
        return _pad_with_kernel(x, widths, mode)
    for axis, (before, after) in widths.items():
        if before or after:
            check_copyable(x, axis, mode)
        size = x.shape[axis]
        if x.is_cpu and x.is_floating_point() and x.element_size() < 4:
            # Under CPU autocast, `cat` refuses every narrow float but the one being cast to.
            x = _take(x, axis, -before, size + after, mode)
        elif mode == "replicate" and size:  # views, whose gradients need no scattering
            sides = ((x.narrow(axis, start, 1), width) for start, width in ((0, before), (size - 1, after)))
            first, last = (edge.expand(*x.shape[:axis], width, *x.shape[x.ndim + axis + 1 :]) for edge, width in sides)
            x = torch.cat([first, x, last], axis)
        else:
            # Indexing is slow beside a plain copy, so only the borders are indexed.
            x = torch.cat([_take(x, axis, -before, 0, mode), x, _take(x, axis, size, size + after, mode)], axis)
    return x


def _take(x: Tensor, axis: int, start: int, stop: int, mode: PaddingMode) -> Tensor:
    """Positions [start, stop) along `axis` of an endlessly padded `x`."""
    sources = source_indices(torch.arange(start, stop, device=x.device), x.shape[axis], mode)
    return x[(slice(None),) * (x.ndim + axis) + (sources,)]


def _has_kernel(x: Tensor, widths: Widths, mode: PaddingMode) -> bool:
    """Whether `F.pad` can do the job, which it then does fastest."""
    if mode not in _KERNEL_MODES or min(widths) < -3 or x.dtype not in _KERNEL_DTYPES or x.numel() == 0:
        return False
    if x.is_cuda and x.requires_grad:  # its kernels add up a gradient in any order, so no run could be repeated
        return False
    if mode != "replicate":
        shape = x.shape
        for axis, (before, after) in widths.items():
            widest = shape[axis] - 1 if mode == "reflect" else shape[axis]
            if before > widest or after > widest:
                return False
    return True


def _pad_with_kernel(x: Tensor, widths: Widths, mode: PaddingMode) -> Tensor:
    # The kernels take one to three padded axes after one or two others.
    count = -min(widths)
    if count < x.ndim <= 5:
        padded = F.pad(x, _in_torch_order(widths, max(count, x.ndim - 2)), mode)
    else:
        padded = F.pad(x.reshape(-1, *x.shape[-count:]), _in_torch_order(widths, count), mode)
        padded = padded.reshape(*x.shape[:-count], *padded.shape[1:])
    return padded if padded.dtype is x.dtype else padded.to(x.dtype)  # CPU autocast widens some kernels


def _in_torch_order(widths: Widths, count: int) -> list[int]:
    """The widths of the last `count` axes as one list, last axis first."""
    return [width for axis in range(-1, -count - 1, -1) for width in widths.get(axis, (0, 0))]
