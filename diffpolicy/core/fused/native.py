"""Runs a block through the compiled kernel, which takes raw addresses of contiguous float32 tensors."""

import ctypes
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from diffpolicy.core.fused.build import THREADED, load_kernel
from diffpolicy.core.fused.geometry import Geometry, links_by_tap

MAX_PRODUCTS_FOR_ONE_THREAD = 1 << 25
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


class Call(ctypes.Structure):
    """Mirrors `Call` in kernel.cpp."""

    _fields_ = (
        ("layer", ctypes.c_void_p),
        *[(name, ctypes.c_int64) for name in ("batch", "film_stride")],
        *[(name, ctypes.c_void_p) for name in ("x", "weight", "packed", "bias", "gain", "offset", "film", "residual")],
        *[(name, ctypes.c_void_p) for name in ("standard", "inverse_std", "y")],
    )


@dataclass
class Tape:
    """Forward calls to run again, and the memory that they point to."""

    is_complete: bool = True
    """False once something has happened that the kernel could not repeat."""
    _calls: bytearray = field(default_factory=bytearray)
    _kept_alive: list[object] = field(default_factory=list)

    def add(self, call: Call, *memory: object) -> None:
        self._calls += bytes(call)
        self._kept_alive.append(memory)

    def add_join(self, first: Tensor, second: Tensor, joined: Tensor) -> None:
        self.is_complete = all(t.is_cpu and t.dtype is torch.float32 and t.is_contiguous() for t in (first, second))
        layer = Layer(steps_out=joined.shape[1], channels_in=first.shape[2], channels_out=joined.shape[2])
        places = {"x": first.data_ptr(), "residual": second.data_ptr(), "y": joined.data_ptr()}
        self.add(Call(ctypes.addressof(layer), len(joined), **places), layer, first, second, joined)

    def play(self) -> None:
        calls = (Call * (len(self._calls) // ctypes.sizeof(Call))).from_buffer(self._calls)
        kernel().forward(calls, len(calls))


active_tape: ContextVar[Tape | None] = ContextVar("active_tape", default=None)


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
    return Layer(length, steps, inputs, outputs, size, *strides, *arrays, groups, 1 if stepwise else steps, epsilon)


def run_block(layer: Layer, *tensors: Any) -> Tensor:
    """`tensors` are x, weight, bias, gain, offset, film and residual; all but the first two may be None."""
    ready: list[Any] = [t if t is None else t.contiguous() for t in tensors]
    if torch.is_grad_enabled():
        return _Block.apply(layer, *ready)
    if (film := tensors[5]) is not None and film.stride(1) == 1:
        ready[5] = film  # may be some columns of a wider table
    x, weight, *rest = ready
    y = x.new_empty(len(x), layer.steps_out, layer.channels_out)
    packed = _packed(layer, weight)
    call = _forward(layer, x, weight, packed, *rest, None, None, y)
    if tape := active_tape.get():
        tape.add(call, ready, packed, y)
        tape.is_complete &= all(a is b for a, b in zip(ready, tensors, strict=True))  # a copy would go stale
    return y


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Tensor:
        y = x.new_empty(len(x), layer.steps_out, layer.channels_out)
        standard = inverse_std = None
        if layer.groups:
            standard = torch.empty_like(y)
            inverse_std = x.new_empty(len(x), layer.steps_out // layer.steps_per_norm, layer.channels_out)
        _forward(layer, x, weight, None, *rest, standard, inverse_std, y)
        ctx.layer = layer
        ctx.save_for_backward(x, weight, *rest[1:4], standard, inverse_std)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        saved = ctx.saved_tensors
        x, weight, gain, offset, film = saved[:5]
        wanted = ctx.needs_input_grad
        gradients = (
            torch.empty_like(x) if wanted[1] else None,
            torch.empty_like(weight) if wanted[2] or wanted[3] else None,
            x.new_empty(ctx.layer.channels_out),
            *(None if values is None else torch.empty_like(values) for values in (gain, offset, film)),
        )
        dy = dy.contiguous()
        kernel().backward(ctypes.addressof(ctx.layer), len(dy), *addresses(dy, *saved, *gradients))
        return tuple(g if needed else None for g, needed in zip((None, *gradients, dy), wanted, strict=True))


def _packed(layer: Layer, weight: Tensor) -> Tensor | None:
    """The weight in the kernel's order, packed again only after it has changed."""
    layout = layer.channels_in, layer.channels_out, layer.taps, layer.weight_stride_in
    stamp = layout, weight.data_ptr(), None if weight.is_inference() else weight._version
    known_stamp, packed = _packed_weights.get(weight, (None, None))
    if stamp != known_stamp:
        packed = weight.new_empty(kernel().packed_size(ctypes.addressof(layer)))
        kernel().pack(ctypes.addressof(layer), weight.data_ptr(), packed.data_ptr())
        _packed_weights[weight] = stamp, packed
    return packed


def _forward(layer: Layer, x: Tensor, *tensors: Tensor | None) -> Call:
    """`tensors` are `Call`'s, from the weight on."""
    film = tensors[5]
    call = Call(ctypes.addressof(layer), len(x), 0 if film is None else film.stride(0), *addresses(x, *tensors))
    kernel().forward(ctypes.addressof(call), 1)
    return call


def addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def kernel() -> Any:
    return load_kernel()
