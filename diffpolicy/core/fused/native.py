"""Runs a block through the compiled kernel, which takes raw addresses of contiguous float32 tensors."""

import ctypes
import os
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from diffpolicy.core.fused.build import THREADED, load_kernel
from diffpolicy.core.fused.geometry import Geometry, links_by_tap

MAX_PRODUCTS_FOR_ONE_THREAD = 1 << 25
MIN_NARROW_WEIGHTS = 1 << 16  # fewer are read from a cache, and gain nothing from 16 bits
_Indices = ctypes.POINTER(ctypes.c_int64)
_packed_weights = WeakTensorKeyDictionary()


class Layer(ctypes.Structure):
    """Mirrors `Layer` in kernel.cpp."""

    _fields_ = (
        *[(name, ctypes.c_int64) for name in ("steps_in", "steps_out", "channels_in", "channels_out", "taps")],
        *[(name, ctypes.c_int64) for name in ("weight_stride_in", "weight_stride_out")],
        *[(name, _Indices) for name in ("tap_start", "link_in", "link_out")],
        *[(name, ctypes.c_int64) for name in ("groups", "steps_per_norm", "is_narrow")],
        ("epsilon", ctypes.c_double),
    )


class Call(ctypes.Structure):
    """Mirrors `Call` in kernel.cpp."""

    _fields_ = (
        ("layer", ctypes.c_void_p),
        *[(name, ctypes.c_int64) for name in ("batch", "film_stride", "adds_to_x", "adds_to_residual")],
        *[(name, ctypes.c_void_p) for name in ("x", "weight", "packed", "bias", "gain", "offset", "film", "residual")],
        *[(name, ctypes.c_void_p) for name in ("standard", "inverse_std", "y")],
    )


def suits_kernel(tensors: tuple[Any, ...], products: int) -> bool:
    # Tracers and function transforms cannot see inside the kernel.
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    for t in tensors:
        if t is not None and not (
            type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype is torch.float32 and t.numel()
        ):
            return False
    if not THREADED and products > MAX_PRODUCTS_FOR_ONE_THREAD:
        return False
    return not torch.is_autocast_enabled("cpu") and load_kernel() is not None


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("The CPU kernel has no second derivative. Set DIFFPOLICY_KERNEL=0.")


def is_standard(norm: nn.GroupNorm) -> bool:
    channels = norm.num_channels
    affine = all(values is not None and values.shape == (channels,) for values in (norm.weight, norm.bias))
    return affine and type(norm) is nn.GroupNorm and channels % norm.num_groups == 0


@cache
def describe_layer(
    geometry: Geometry, length: int, inputs: int, outputs: int, groups: int, stepwise: bool, epsilon: float
) -> Layer:
    taps, size, steps = links_by_tap(geometry, length), geometry.kernel_size, geometry.output_length(length)
    tables = [
        [0, *accumulate(map(len, taps))],
        *([link[side] for tap in taps for link in tap] for side in (0, 1)),
    ]
    arrays = [(ctypes.c_int64 * len(table))(*table) for table in tables]
    strides = (outputs * size, size) if geometry.transposed else (size, inputs * size)
    is_narrow = weight_bits() == 16 and inputs * outputs * size >= MIN_NARROW_WEIGHTS
    norm = groups, 1 if stepwise else steps
    return Layer(length, steps, inputs, outputs, size, *strides, *arrays, *norm, is_narrow, epsilon)


def run_block(layer: Layer, *tensors: Any) -> Tensor:
    """`tensors` are x, weight, bias, gain, offset, film and residual; all but the first two may be None."""
    ready: list[Any] = [t if t is None else t.contiguous() for t in tensors]
    x, weight, *rest = ready
    if torch.is_grad_enabled():
        return _Block.apply(layer, *ready)
    y, packed = x.new_empty(len(x), layer.steps_out, layer.channels_out), packed_weight(layer, weight)
    kernel().forward(_call(layer, len(y), x, weight, packed, *rest, None, None, y), 1)
    return y


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Tensor:
        y = x.new_empty(len(x), layer.steps_out, layer.channels_out)
        standard = inverse_std = None
        if layer.groups:
            standard = torch.empty_like(y)
            inverse_std = x.new_empty(len(x), layer.steps_out // layer.steps_per_norm, layer.channels_out)
        kernel().forward(_call(layer, len(y), x, weight, None, *rest, standard, inverse_std, y), 1)
        ctx.layer = layer
        ctx.save_for_backward(x, weight, *rest[1:4], standard, inverse_std)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight, gain, offset, film, *statistics = ctx.saved_tensors
        layer, wanted, dy = ctx.layer, ctx.needs_input_grad, dy.contiguous()
        dx = torch.empty_like(x) if wanted[1] else None
        dweight = torch.empty_like(weight) if wanted[2] or wanted[3] else None
        rest = [
            x.new_empty(layer.channels_out),
            *(t if t is None else torch.empty_like(t) for t in (gain, offset, film)),
        ]
        call = _call(layer, len(x), x, weight, None, None, gain, offset, film, None, *statistics)
        kernel().backward(call, _call(layer, len(x), dx, dweight, None, *rest, None, None, None, dy), 1)
        return tuple(g if needed else None for g, needed in zip((None, dx, dweight, *rest, dy), wanted, strict=True))


def packed_weight(layer: Layer, weight: Tensor) -> Tensor:
    """The weight in the kernel's order, packed again only after it has changed."""
    layout = layer.channels_in, layer.channels_out, layer.taps, layer.weight_stride_in, layer.is_narrow
    stamp = layout, weight.data_ptr(), None if weight.is_inference() else weight._version
    known_stamp, packed = _packed_weights.get(weight, (None, None))
    if stamp != known_stamp:
        packed = weight.new_empty(kernel().packed_size(ctypes.addressof(layer)))
        kernel().pack(ctypes.addressof(layer), weight.data_ptr(), packed.data_ptr())
        _packed_weights[weight] = stamp, packed
    return packed


def weight_bits() -> int:
    if (bits := os.environ.get("DIFFPOLICY_WEIGHT_BITS") or "32") not in ("16", "32"):
        raise ValueError(f"DIFFPOLICY_WEIGHT_BITS is {bits!r}. Set it to 16 or 32.")
    return int(bits)


def _call(layer: Layer, batch: int, *tensors: Tensor | None) -> Any:
    """`tensors` are `Call`'s."""
    return ctypes.byref(Call(ctypes.addressof(layer), batch, 2 * layer.channels_out, 0, 0, *addresses(*tensors)))


def addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def kernel() -> Any:
    return load_kernel()
