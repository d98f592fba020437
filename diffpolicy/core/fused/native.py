"""Runs a block through the compiled kernel, which takes raw addresses of contiguous float32 tensors."""

import ctypes
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakTensorKeyDictionary

from diffpolicy.core.fused.build import load_kernel
from diffpolicy.core.fused.geometry import Geometry, links_by_tap

_Indices = ctypes.POINTER(ctypes.c_int64)
_packed_weights = WeakTensorKeyDictionary()


class Layer(ctypes.Structure):
    """Mirrors `Layer` in kernel.cpp."""

    _fields_ = (
        *[(name, ctypes.c_int64) for name in ("steps_in", "steps_out", "channels_in", "channels_out", "taps")],
        *[(name, ctypes.c_int64) for name in ("weight_stride_in", "weight_stride_out")],
        *[(name, _Indices) for name in ("tap_start", "link_in", "link_out")],
        *[(name, ctypes.c_int64) for name in ("groups", "steps_per_norm")],
        ("epsilon", ctypes.c_double),
    )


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
    return Layer(length, steps, inputs, outputs, size, *strides, *arrays, groups, 1 if stepwise else steps, epsilon)


def run_block(layer: Layer, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Tensor:
    """`rest` is bias, gain, offset, film and residual."""
    if torch.is_grad_enabled():
        return _Block.apply(layer, x, weight, *rest)
    y = x.new_empty(len(x), layer.steps_out, layer.channels_out)
    _call("forward", layer, x, weight, _packed(layer, weight), *rest, None, None, y)
    return y


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Tensor:
        y = x.new_empty(len(x), layer.steps_out, layer.channels_out)
        standard = inverse_std = None
        if layer.groups:
            standard = torch.empty_like(y)
            inverse_std = x.new_empty(len(x), layer.steps_out // layer.steps_per_norm, layer.channels_out)
        _call("forward", layer, x, weight, None, *rest, standard, inverse_std, y)
        ctx.layer = layer
        ctx.save_for_backward(x, weight, *rest[1:4], standard, inverse_std)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        x, weight, gain, offset, film = saved[:5]
        wanted = ctx.needs_input_grad
        gradients = (
            torch.empty_like(x) if wanted[1] else None,
            torch.empty_like(weight) if wanted[2] or wanted[3] else None,
            x.new_empty(ctx.layer.channels_out),
            *(None if values is None else torch.empty_like(values) for values in (gain, offset, film)),
        )
        _call("backward", ctx.layer, dy.contiguous(), *saved, *gradients)
        return tuple(g if needed else None for g, needed in zip((None, *gradients, dy), wanted, strict=True))


def _packed(layer: Layer, weight: Tensor) -> Tensor | None:
    """The weight in the kernel's order, packed again only after it has changed."""
    stamp = weight.data_ptr(), weight.shape, None if weight.is_inference() else weight._version
    known_stamp, packed = _packed_weights.get(weight, (None, None))
    if stamp != known_stamp:
        kernel: Any = load_kernel()
        packed = weight.new_empty(kernel.packed_size(ctypes.addressof(layer)))
        kernel.pack(ctypes.addressof(layer), weight.data_ptr(), packed.data_ptr())
        _packed_weights[weight] = stamp, packed
    return packed


def _call(function: str, layer: Layer, first: Tensor, *tensors: Tensor | None) -> None:
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    getattr(load_kernel(), function)(ctypes.addressof(layer), len(first), first.data_ptr(), *addresses)
