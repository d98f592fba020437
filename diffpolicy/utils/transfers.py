"""Copies to a GPU that the host does not wait for. A plain `to` waits until the GPU has done all its earlier work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pinned_like(values: Tensor, device: torch.device) -> Tensor:
    """Host memory that `device` can read by itself. PyTorch keeps it from being reused until that is done."""
    with torch.cuda.device(device):  # or a new thread would start CUDA on the first GPU
        return torch.empty_like(values, pin_memory=True)


def constant(values: Sequence[Any], device: torch.device) -> Tensor:
    """In a graph it is made on the device, since a copy from the host would keep a GPU from capturing it."""
    return upload(torch.tensor(values, device=device if torch.compiler.is_compiling() else "cpu"), device)


def upload(values: Tensor, like: Tensor | torch.device) -> Tensor:
    """`values.to(like)`: on that device, or on that tensor's device and in its dtype."""
    device = like.device if isinstance(like, Tensor) else like
    if device.type == "cuda" and values.is_cpu and not torch.compiler.is_compiling():
        values = pinned_like(values, device).copy_(values).to(device, non_blocking=True)
    return values.to(like)
