"""Resizes a camera's frames in the compiled kernel."""

import torch
from torch import Tensor

from diffpolicy.core.fused.native import addresses, kernel, suits_kernel

MAX_CHANNELS = 4


def suits_resize(images: Tensor) -> bool:
    """Whether (..., C, H, W) are bytes laid out as cameras give them, with the channels last."""
    is_plain = type(images) is Tensor and images.is_cpu and not torch.overrides.has_torch_function((images,))
    is_camera = images.dtype is torch.uint8 and images.ndim > 2 and images.shape[-3] <= MAX_CHANNELS
    return is_plain and is_camera and images.stride(-3) <= 1 and suits_kernel((), 0)


def resize_bytes(images: Tensor, rows: int, columns: int) -> Tensor:
    pixels = images.movedim(-3, -1).contiguous()
    *leading, height, width, channels = pixels.shape
    resized = pixels.new_empty(*leading, rows, columns, channels)
    kernel().resize(pixels.shape[:-3].numel(), height, width, channels, rows, columns, *addresses(pixels, resized))
    return resized.movedim(-1, -3)
