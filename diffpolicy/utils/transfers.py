"""Copies to a GPU that the host does not wait for. A plain `to` waits until the GPU has done all its earlier work."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 512  # bytes, as from CUDA's allocator, so that kernels treat a packed tensor like any other

_constants: dict[tuple[Any, ...], Tensor] = {}  # never dropped: a CUDA graph may hold their addresses


def pinned_like(values: Tensor, device: torch.device) -> Tensor:
    """Host memory that `device` can read by itself. PyTorch keeps it from being reused until that is done."""
    with torch.cuda.device(device):  # or a new thread would start CUDA on the first GPU
        return torch.empty_like(values, pin_memory=True)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`."""
    if device.type != "cuda" or not values.is_cpu:
        return values.to(device)
    return pinned_like(values, device).copy_(values).to(device, non_blocking=True)


def constant(values: Tensor, like: Tensor | torch.device) -> Tensor:
    """`values.to(like)`, for a few numbers that never change: each device is sent them once. Do not write to it."""
    device, dtype = (like.device, like.dtype) if isinstance(like, Tensor) else (like, values.dtype)
    if device.type == "cpu" or not values.is_cpu or torch.compiler.is_compiling():
        return values.to(like)
    key = device, dtype, values.dtype, values.shape, values.numpy().tobytes()
    if key not in _constants:
        with torch.inference_mode(False):  # so that training can use it too
            _constants[key] = values.to(device, dtype)
    return _constants[key]


class Packed:
    """`tensors` has copies of the given ones on the device. Those from the host arrive in a single transfer."""

    def __init__(self, given: Sequence[Tensor], device: torch.device) -> None:
        self._layouts = {n: torch.empty_like(values, device="meta") for n, values in enumerate(given) if values.is_cpu}
        self._starts = [0, *accumulate(each.nbytes + -each.nbytes % ALIGNMENT for each in self._layouts.values())]
        self._block = torch.empty(self._starts[-1], dtype=torch.uint8, device=device)
        places = self._places(self._block)
        self.tensors = [places[n] if n in places else torch.empty_like(values) for n, values in enumerate(given)]
        self.fill(given)

    def fill(self, given: Sequence[Tensor]) -> None:
        """Overwrite `tensors` with others of the same shapes."""
        is_cuda, outgoing = self._block.is_cuda, torch.empty(self._starts[-1], dtype=torch.uint8)
        outgoing = pinned_like(outgoing, self._block.device) if is_cuda else outgoing
        places = self._places(outgoing)
        for n, (own, values) in enumerate(zip(self.tensors, given, strict=True)):
            places.get(n, own).copy_(values)
        self._block.copy_(outgoing, non_blocking=is_cuda)

    def _places(self, block: Tensor) -> dict[int, Tensor]:
        return {
            n: block[start : start + each.nbytes].view(each.dtype).as_strided(each.shape, each.stride())
            for (n, each), start in zip(self._layouts.items(), self._starts, strict=False)
        }
