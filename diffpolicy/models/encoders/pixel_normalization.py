"""Pixels in the units that a backbone was trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diffpolicy.utils.errors import require

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PixelNormalization(nn.Module):
    """Frames (...,3,H,W) in [-1, 1] -> (x - mean) / std, where x is the same frames in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN))
        self.register_buffer("std", torch.tensor(IMAGENET_STD))

    def adopt(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> None:
        """Use a backbone's own figures, where it states them."""
        if mean is not None and std is not None:
            require(len(mean) == len(std) == 3 and min(std) > 0, f"The backbone's {mean=} and {std=} are not for RGB.")
            self.mean.copy_(torch.tensor(mean))
            self.std.copy_(torch.tensor(std))

    def forward(self, frames: Tensor) -> Tensor:
        return (frames - (2 * self.mean - 1)[:, None, None]) / (2 * self.std)[:, None, None]
