"""Bring images to a size, and shift or crop them at random. Height and width are the last two axes."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from diffpolicy.core._checks import as_integer, as_integers
from diffpolicy.core.alignment import pad_to_size
from diffpolicy.core.fused.resize import resize_bytes, suits_resize
from diffpolicy.core.modes import PaddingMode
from diffpolicy.core.padding import Fill, channels_last_format, pad_axes


def resize(images: Tensor, size: int | Sequence[int]) -> Tensor:
    """Stretch (..., C, H, W) images to `size`, (height, width): bilinear and antialiased.

    The dtype is kept, with integers rounded. Images that already have that size are returned as they are.
    """
    size = as_integers(size, 2, "size", minimum=1)
    if _image_size(images) == size:
        return images
    if images.is_complex():
        return torch.complex(resize(images.real, size), resize(images.imag, size))
    if images.numel() == 0:
        return images.new_empty(*images.shape[:-2], *size)
    if not torch.compiler.is_compiling() and suits_resize(images):
        return resize_bytes(images, *size)

    # Working in floats gives every device the same answer; torch's uint8 kernel rounds differently.
    fits_float32 = images.dtype == torch.float32 or images.element_size() < 4
    images_NCHW = images.reshape(-1, *images.shape[-3:]) if images.ndim > 2 else images[None, None]
    images_NCHW = images_NCHW.to(torch.float32 if fits_float32 else torch.float64)
    resized = F.interpolate(images_NCHW, size, mode="bilinear", antialias=True)
    if not images.is_floating_point():
        resized = resized.round()
    return resized.to(images.dtype).reshape(*images.shape[:-2], *size)


def letterbox(images: Tensor, size: int | Sequence[int], *, value: Fill = 0) -> Tensor:
    """`resize` (..., C, H, W) images to fit `size` without distortion, centred between bars of `value`."""
    box_height, box_width = as_integers(size, 2, "size", minimum=1)
    height, width = _image_size(images)
    scale = min(box_height / height, box_width / width)
    fitted = resize(images, (max(round(height * scale), 1), max(round(width * scale), 1)))
    return pad_to_size(fitted, (box_height, box_width), side="both", value=value)[0]


def random_crop(images: Tensor, size: int | Sequence[int], generator: torch.Generator) -> Tensor:
    """Cut a `size` window out of (B, ..., H, W) images, at a uniformly random place for each batch row.

    All frames and channels of a row share its window. `generator` is a CPU generator wherever the images
    are, so that a seed gives the same crops on every device.
    """
    crop_height, crop_width = as_integers(size, 2, "size", minimum=1)
    height, width = _image_size(images, batched=True)
    if crop_height > height or crop_width > width:
        raise ValueError(f"Cannot crop {crop_height} x {crop_width} out of {height} x {width} images. Resize first.")
    batch = images.shape[0]
    top_B = torch.randint(height - crop_height + 1, (batch,), generator=generator, device="cpu")
    left_B = torch.randint(width - crop_width + 1, (batch,), generator=generator, device="cpu")
    return crop_rows(images, top_B, left_B, (crop_height, crop_width))


def random_shift(
    images: Tensor, max_shift: int, generator: torch.Generator, *, mode: PaddingMode = "replicate"
) -> Tensor:
    """Shift (B, ..., H, W) images by up to `max_shift` pixels each way: pad, then `random_crop`."""
    max_shift = as_integer(max_shift, "max_shift")
    size = _image_size(images, batched=True)
    padded = pad_axes(images, {-2: (max_shift, max_shift), -1: (max_shift, max_shift)}, mode=mode)
    return random_crop(padded, size, generator)


def crop_rows(images: Tensor, top_B: Tensor, left_B: Tensor, size: tuple[int, int]) -> Tensor:
    """Cut (B, ..., H, W) images to `size` at each row's own corner. P counts a row's planes; Y, X are a window's."""
    crop_height, crop_width = size
    top_B, left_B = top_B.to(images.device), left_B.to(images.device)
    batch, *planes, height, width = images.shape
    shape = (batch, *planes, crop_height, crop_width)
    if images.numel() == 0:
        return images.reshape(shape)

    arange = partial(torch.arange, device=images.device)
    y_BY = top_B[:, None] + arange(crop_height)
    if images.is_cpu and not images.requires_grad and not torch.compiler.is_compiling():
        # Copying whole lines is far quicker than indexing each pixel. But the view overlaps itself: its gradient,
        # and the dense copy that MPS may make of it, would be `crop_width` times the size of the images.
        line_BPY = arange(batch * math.prod(planes)).view(batch, -1, 1) * height + y_BY[:, None]
        line_starts = (line_BPY * width + left_B[:, None, None]).flatten()
        crops = images.flatten().unfold(0, crop_width, 1).index_select(0, line_starts)
    else:
        images_BHWP, x_BX = (
            images.reshape(batch, -1, height, width).movedim(1, -1),
            left_B[:, None] + arange(crop_width),
        )
        crops = images_BHWP[arange(batch)[:, None, None], y_BY[:, :, None], x_BX[:, None]].movedim(-1, 1)
    return crops.reshape(shape).contiguous(memory_format=channels_last_format(images) or torch.contiguous_format)


def _image_size(images: Tensor, *, batched: bool = False) -> tuple[int, int]:
    if images.ndim < 2 + batched or 0 in images.shape[-2:]:
        expected = "(B, ..., H, W)" if batched else "(..., H, W)"
        raise ValueError(f"images must have shape {expected} with at least one pixel, got {tuple(images.shape)}.")
    return images.shape[-2], images.shape[-1]
