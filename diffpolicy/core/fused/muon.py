"""Muon's update in the compiled kernel, which suits matrices small enough for a core's cache."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffpolicy.core.fused.native import addresses, kernel, suits_kernel

MAX_SIZE = 1 << 17


def suits_muon(weight: Tensor, momentum: Tensor, gradient: Tensor) -> bool:
    size, rows, tensors = weight.numel(), weight.shape[0], (weight, momentum, gradient)
    return (
        size <= MAX_SIZE
        and suits_kernel(tensors, 0)
        and min(rows, size // rows) % 16 == 0
        and all(tensor.is_contiguous() and tensor.numel() == size for tensor in tensors)
    )


def muon_update(matrices: Sequence[tuple[Tensor, Tensor, Tensor]], *rule: float) -> None:
    """Changes each weight and momentum in place, given its gradient. `rule` is `Rule` in muon.cpp."""
    fields: list[Any] = [n for m in matrices for n in (m[0].shape[0], m[0].numel() // m[0].shape[0], *addresses(*m))]
    kernel().muon((ctypes.c_int64 * len(fields))(*fields), len(matrices), (ctypes.c_double * len(rule))(*rule))
    torch.autograd.graph.increment_version([weight for weight, _, _ in matrices])
