"""Keypoints that follow objects, with no labels. Axes: B batch, K colours, H height, W width."""

from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.modalities.image import Byte, Colour
from diffpolicy.models.encoders.observation import HEAT
from diffpolicy.policy.objectives.objective import Objective
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import OBJECTIVES
from diffpolicy.utils.errors import require
from diffpolicy.utils.random import BatchRandom

BIN = 8  # levels of a colour channel that are looked up together
SKIP = 2  # every second pixel gives much the same centroids
SURE = 4  # of those pixels. Fewer may be stray ones, and for a rare colour those are most of what is seen
Palette = Annotated[list[Colour | tuple[Byte, Byte, Byte, Byte]], Field(min_length=1)]
"""A pixel has the nearest colour. One with a fourth number takes the pixels within that distance, and no others."""


@OBJECTIVES.register("colour_centroids")
class ColourCentroids(Objective):
    """Holds a camera's first keypoints to the centroids of the colours in its palette, where those are in view.

    An encoder learns to tell episodes apart by whatever is largest, and overlooks a small object. The
    colours only teach it: at inference it finds the keypoints by itself, under any light that it was trained for.

    `heat` weighs a cross-entropy between each heat map and its colour's pixels. A centroid alone says too little of
    where to look for a colour that few frames show.
    """

    compiles = True
    nearest: Tensor
    """For each camera, the place in its palette of each bin of colours."""

    def __init__(self, palettes: dict[str, Palette], weight: PositiveFloat = 1.0, heat: NonNegativeFloat = 0.0) -> None:
        super().__init__()
        self.palettes, self.weight, self.heat = palettes, weight, heat
        self.heat_maps = list(palettes) if heat else []

    def build(self, spec: PolicySpec, feature_dims: Mapping[str, int]) -> None:
        require(
            not self.heat or spec.encoder["name"] == "causal_video",
            "colour_centroids: heat needs encoder=causal_video.",
        )
        bins = torch.cartesian_prod(*[torch.arange(BIN / 2, 256, BIN, device="cpu")] * 3)
        nearest = []
        for key, palette in self.palettes.items():
            require(key in spec.frame_sizes and key in feature_dims, f"colour_centroids: '{key}' is no encoded camera.")
            require(2 * len(palette) <= feature_dims[key], f"colour_centroids: '{key}' has too few keypoints.")
            distances = torch.cdist(bins, bins.new_tensor([colour[:3] for colour in palette]))
            for own, (_, _, _, *radius) in zip(distances.T, palette, strict=True):
                if radius:
                    own.copy_((own - radius[0]).where(own < radius[0], torch.inf))
            nearest.append(distances.argmin(dim=1))
        self.register_buffer("nearest", torch.stack(nearest), persistent=False)

    def loss(self, batch: Batch, rows: slice, features: Observations, random: BatchRandom | None) -> Tensor:
        errors = []
        for (key, palette), table in zip(self.palettes.items(), self.nearest, strict=True):
            keypoints = features[key][:, -1, : 2 * len(palette)].unflatten(1, (-1, 2))
            red, green, blue = (batch.shifted[key][:, -1, :, ::SKIP, ::SKIP] >> BIN.bit_length() - 1).int().unbind(1)
            nearest = table[(red * (256 // BIN) + green) * (256 // BIN) + blue]
            targets, pixels = centroids(nearest, len(palette))
            error, certainty = (keypoints - targets).abs(), pixels > 0
            if self.heat:
                error = error + self.heat * _cross_entropies(features[key + HEAT], nearest, pixels)[..., None]
                certainty = (pixels / SURE).clamp(max=1).square()
            errors.append((error * certainty[..., None]).mean())
        return torch.stack(errors).mean() * (self.weight * len(keypoints) / len(batch.actions))


def centroids(labels_BHW: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The x and y (B,K,2) of each label's pixels, from -1 to 1, and how many it has (B,K)."""
    batch, height, width = labels_BHW.shape
    labels, indices = labels_BHW.flatten(1), torch.arange(height * width, device=labels_BHW.device)
    # Whole numbers add up to the same in any order, and so on any device.
    across, down, pixels = (
        labels.new_zeros(batch, count).scatter_add_(1, labels, values.expand(batch, -1))
        for values in (indices % width, indices // width, torch.ones_like(indices))
    )
    means = torch.stack([across / (width - 1), down / (height - 1)], dim=-1) / pixels.clamp(min=1)[..., None]
    return 2 * means - 1, pixels


def _cross_entropies(log_heat: Tensor, labels_BHW: Tensor, pixels_BK: Tensor) -> Tensor:
    """(B,K): of each heat map in `log_heat` (B, rows, columns, at least K), against the cells of its label's pixels."""
    (_, rows, columns, maps), device = log_heat.shape, log_heat.device
    down, across = (
        torch.linspace(0, cells - 1, size, device=device).round().long()
        for cells, size in zip((rows, columns), labels_BHW.shape[1:], strict=True)
    )
    entries = ((down[:, None] * columns + across) * maps + labels_BHW).flatten(1)
    counts = (
        torch.zeros_like(log_heat).flatten(1).scatter_add_(1, entries, torch.ones_like(entries, dtype=log_heat.dtype))
    )
    return -(counts.view_as(log_heat) * log_heat).sum((1, 2))[:, : pixels_BK.shape[1]] / pixels_BK.clamp(min=1)
