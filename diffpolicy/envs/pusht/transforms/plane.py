"""Geometry in the plane. A point is (x, y) and a pose is (x, y, angle in radians)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.utils.errors import require


def rotate(points: Tensor, angle: Tensor) -> Tensor:
    """Points (...,2) about the origin; `angle` broadcasts against (...)."""
    x, y = points.unbind(-1)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """(B,W) -> (B,1,...,1,W), to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 2), values.shape[-1])


def with_xy(values: Tensor, xy: Tensor) -> Tensor:
    """`values` with its first two columns replaced."""
    return xy if values.shape[-1] == 2 else torch.cat([xy, values[..., 2:]], dim=-1)


class PlanarTransform(Transform):
    """Acts on the named points and poses, and on the first two action columns as a point."""

    points: Sequence[str]
    poses: Sequence[str]

    def check(self, obs: Observations, action_dim: int) -> None:
        require(action_dim >= 2, f"The transform {type(self).__name__} needs actions that start with x and y.")
        for key in self.points:
            self.require_key(obs, key, 2)
        for key in self.poses:
            self.require_key(obs, key, 3)
