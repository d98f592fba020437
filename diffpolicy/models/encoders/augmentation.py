"""Augmentation of frames (B,T,3,H,W). The frames of a row all change alike."""

import torch
from torch import Tensor

from diffpolicy.core import pad_axes
from diffpolicy.core.images import crop_rows
from diffpolicy.utils.random import BatchRandom
from diffpolicy.utils.transfers import constant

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
    """Scale the saturation, contrast, brightness and tint of frames in [-1, 1] by 1 ± `strength`."""
    changes = (strength * (2 * random.rand(6) - 1)).to(frames)[:, None]
    saturation, contrast, brightness, tint = changes.split([1, 1, 1, 3], dim=2)
    # All four are linear, so one matrix product over the pixels does them together.
    pixels_BN3, luma = frames.movedim(2, -1).flatten(1, 3), constant(torch.tensor(LUMA), frames)[:, None]
    gain = (1 + brightness) * (1 + TINT * tint)
    matrix = (1 + saturation) * constant(torch.eye(3), frames) - saturation * luma
    bias = gain * (1 - contrast * (pixels_BN3 @ luma).mean(dim=1, keepdim=True)) - 1
    pixels_BN3 = torch.baddbmm(bias, pixels_BN3, matrix * (1 + contrast) * gain).clamp_(-1, 1)
    return pixels_BN3.unflatten(1, (frames.shape[1], *frames.shape[3:])).movedim(-1, 2)
