"""Point clouds: (points, columns), where the columns start with x, y and z."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from pydantic import PositiveInt

from diffpolicy.config.design import PolicyDesign
from diffpolicy.data.keys import KeyInfo
from diffpolicy.modalities.modality import Modality
from diffpolicy.registry import MODALITIES
from diffpolicy.utils.errors import require

if TYPE_CHECKING:
    from torch import Tensor, nn

PREVIEW_SIZE = 224


@MODALITIES.register("point_cloud")
class PointCloud(Modality):
    priority = -3
    summary = "points in the dataset's units"

    def __init__(self, key: str, design: PolicyDesign, shape: tuple[PositiveInt, ...]) -> None:
        super().__init__(key, design, shape)
        require(len(shape) == 2 and shape[1] >= 3, f"'{key}' is {tuple(shape)}, not points with x, y and z.")
        self.points, self.columns = min(shape[0], design.cloud.points), shape[1] if design.cloud.extra_columns else 3
        self.normalizer_shape = (self.columns,)

    @staticmethod
    def recognises(info: KeyInfo) -> bool:
        return info.dtype.kind == "f" and len(info.shape) == 2 and 3 <= info.shape[1] <= 9 and info.shape[0] > 0

    @staticmethod
    def fault(frames: np.ndarray) -> str:
        return Modality.fault(frames) and "It has a NaN or an infinity. Replace such points by copies of valid ones."

    @staticmethod
    def preview(frame: np.ndarray, info: KeyInfo, low: float, high: float) -> np.ndarray:
        """Seen along z, lighter where higher."""
        pixels = np.full((PREVIEW_SIZE, PREVIEW_SIZE, 3), 0.1)
        xyz = frame[np.isfinite(frame[:, :3]).all(axis=1), :3].astype(np.float64)
        if len(xyz):
            xyz = xyz[xyz[:, 2].argsort()] - (xyz.min(axis=0) + xyz.max(axis=0)) / 2
            x, y = ((xyz[:, :2] / (np.ptp(xyz[:, :2]) or 1) * 0.9 + 0.5) * PREVIEW_SIZE).astype(int).T
            height = xyz[:, 2:] / (np.ptp(xyz[:, 2]) or 1) + 0.5
            for down, right in np.ndindex(2, 2):
                pixels[PREVIEW_SIZE - y - down, x + right] = (1 - height) * [0.2, 0.4, 0.9] + height * [1.0, 0.9, 0.4]
        return pixels

    @property
    def settings(self) -> object:
        return self.points, self.columns

    def prepare(self, values: Tensor) -> Tensor:
        """Evenly spaced points, and their leading columns."""
        import torch

        kept = torch.arange(self.points, device=values.device) * self.shape[0] // self.points
        return values[..., kept, : self.columns]

    def new_encoder(self) -> nn.Module:
        from diffpolicy.models.encoders.point_cloud import PointCloudEncoder

        return PointCloudEncoder(self.steps, self.columns, self.design.cloud.channels, self.design.cloud.features)
