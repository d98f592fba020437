"""Augmentation of frames (B,T,3,H,W). The frames of a row all change alike."""

import torch
from torch import Tensor

from diffpolicy.core import pad_axes
from diffpolicy.core.fused.camera import recolour
from diffpolicy.core.images import crop_rows
from diffpolicy.utils.random import BatchRandom
from diffpolicy.utils.transfers import upload

LUMA = (0.299, 0.587, 0.114)
TINT = 0.25  # of the strength: lighting changes a scene's colour less than its brightness


def shift(frames: Tensor, pixels: int, random: BatchRandom) -> Tensor:
    padded = pad_axes(frames, dict.fromkeys((-2, -1), (pixels, pixels)), mode="replicate")
    return crop(padded, (frames.shape[-2], frames.shape[-1]), random)


def crop(frames: Tensor, size: tuple[int, int], random: BatchRandom | None) -> Tensor:
    """Without `random`, the centre."""
    down, across = frames.shape[-2] - size[0], frames.shape[-1] - size[1]
    if random:
        return crop_rows(frames, random.randint(down + 1), random.randint(across + 1), size)
    return frames[..., down // 2 : down // 2 + size[0], across // 2 : across // 2 + size[1]]


def jitter_colours(frames: Tensor, strength: float, random: BatchRandom) -> Tensor:
    """uint8 -> floats in [-1, 1], with the saturation, contrast, brightness and tint scaled by 1 ± `strength`."""
    changes = (strength * (2 * random.rand(6) - 1))[:, None]
    saturation, contrast, brightness, tint = changes.split([1, 1, 1, 3], dim=2)
    # All four are linear, so one matrix product over the pixels does them together.
    gain, luma = (1 + brightness) * (1 + TINT * tint), upload(torch.tensor(LUMA), changes)[:, None]
    of_pixel = ((1 + saturation) * upload(torch.eye(3), changes) - saturation * luma) * (1 + contrast)
    weights = torch.cat([of_pixel, -contrast * luma.expand(3, 3)], dim=1) * gain
    mixes = torch.cat([weights / 127.5, gain - 1 - weights.sum(dim=1, keepdim=True)], dim=1)
    return recolour(frames, mixes.to(frames.device))
