"""Keypoints that follow objects, with no labels. Axes: B batch, K colours, H height, W width."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.modalities.image import Byte, Colour
from diffpolicy.policy.objectives.objective import Objective
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import OBJECTIVES
from diffpolicy.utils.errors import require
from diffpolicy.utils.random import BatchRandom
from diffpolicy.utils.transfers import upload

BIN = 8  # levels of a colour channel that are looked up together
SKIP = 2  # every second pixel gives much the same centroids
Palette = Annotated[list[Colour | tuple[Byte, Byte, Byte, Byte]], Field(min_length=1)]
"""A pixel has the nearest colour. One with a fourth number takes the pixels within that distance, and no others."""


@OBJECTIVES.register("colour_centroids")
class ColourCentroids(Objective):
    """Holds a camera's first keypoints to the centroids of the colours in its palette, where those are in view.

    An encoder learns to tell episodes apart by whatever is largest, and overlooks a small object. The
    colours only teach it: at inference it finds the keypoints by itself, under any light that it was trained for.
    """

    def __init__(self, palettes: dict[str, Palette], weight: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.palettes, self.weight = palettes, weight
        self._nearest: dict[str, Tensor] = {}

    def build(self, spec: PolicySpec, feature_dims: Mapping[str, int]) -> None:
        bins = torch.cartesian_prod(*[torch.arange(BIN / 2, 256, BIN, device="cpu")] * 3)
        for key, palette in self.palettes.items():
            require(key in spec.frame_sizes and key in feature_dims, f"colour_centroids: '{key}' is no encoded camera.")
            require(2 * len(palette) <= feature_dims[key], f"colour_centroids: '{key}' has too few keypoints.")
            distances = torch.cdist(bins, bins.new_tensor([colour[:3] for colour in palette]))
            for own, (_, _, _, *radius) in zip(distances.T, palette, strict=True):
                if radius:
                    own.copy_((own - radius[0]).where(own < radius[0], torch.inf))
            self._nearest[key] = distances.argmin(dim=1)

    def loss(self, batch: Batch, rows: slice, features: Observations, random: BatchRandom | None) -> Tensor:
        errors = []
        for key, palette in self.palettes.items():
            keypoints = features[key][:, -1, : 2 * len(palette)].unflatten(1, (-1, 2))
            red, green, blue = (batch.shifted[key][:, -1, :, ::SKIP, ::SKIP] >> BIN.bit_length() - 1).int().unbind(1)
            nearest = upload(self._nearest[key], red.device)[(red * (256 // BIN) + green) * (256 // BIN) + blue]
            targets, in_view = centroids(nearest, len(palette))
            errors.append(((keypoints - targets).abs() * in_view[..., None]).mean())
        return torch.stack(errors).mean() * (self.weight * len(keypoints) / len(batch.actions))


def centroids(labels_BHW: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The x and y (B,K,2) of each label's pixels, from -1 to 1, and whether it has any (B,K)."""
    batch, height, width = labels_BHW.shape
    labels, indices = labels_BHW.flatten(1), torch.arange(height * width, device=labels_BHW.device)
    # Whole numbers add up to the same in any order, and so on any device.
    across, down, pixels = (
        labels.new_zeros(batch, count).scatter_add_(1, labels, values.expand(batch, -1))
        for values in (indices % width, indices // width, torch.ones_like(indices))
    )
    means = torch.stack([across / (width - 1), down / (height - 1)], dim=-1) / pixels.clamp(min=1)[..., None]
    return 2 * means - 1, pixels > 0
