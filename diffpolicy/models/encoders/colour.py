"""Colour augmentation."""

import torch
from torch import Tensor

LUMA = (0.299, 0.587, 0.114)
TINT = 0.25  # of the strength: lighting changes a scene's colour less than its brightness


def jitter_colours(frames: Tensor, strength: float, generator: torch.Generator) -> Tensor:
    """Scale the saturation, contrast, brightness and tint of (B,T,3,H,W) frames in [-1, 1] by 1 ± `strength`.

    The frames of a row change alike, as under one light.
    """
    changes = (strength * (2 * torch.rand(len(frames), 6, generator=generator) - 1)).to(frames)[:, None, :, None, None]
    saturation, contrast, brightness, tint = changes.split([1, 1, 1, 3], dim=2)
    grey = (frames * frames.new_tensor(LUMA)[:, None, None]).sum(dim=2, keepdim=True)
    frames = frames + saturation * (frames - grey)
    frames = frames + contrast * (frames - grey.mean(dim=(1, 3, 4), keepdim=True))
    return ((frames + 1) * (1 + brightness) * (1 + TINT * tint) - 1).clamp(-1, 1)
