"""Rotations in space, to and from matrices (...,3,3). 6D is a matrix's first two rows (Zhou et al., 2019)."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from diffpolicy.utils.transfers import upload

Format = Literal["axis_angle", "quaternion_xyzw", "quaternion_wxyz", "euler_xyz"]
WIDTHS: dict[str, int] = {"axis_angle": 3, "quaternion_xyzw": 4, "quaternion_wxyz": 4, "euler_xyz": 3}
TINY = 1e-12


def to_matrix(values: Tensor, format: Format) -> Tensor:
    if format == "euler_xyz":  # about the fixed axes x, then y, then z
        x, y, z = to_matrix(values[..., None] * upload(torch.eye(3), values), "axis_angle").unbind(-3)
        return z @ y @ x
    if format == "axis_angle":
        angle = values.square().sum(-1, keepdim=True).clamp(min=TINY).sqrt()
        values = torch.cat([values * (angle / 2).sin() / angle, (angle / 2).cos()], dim=-1)
    x, y, z, w = normalize(values.roll(-1, -1) if format == "quaternion_wxyz" else values, dim=-1).unbind(-1)
    return _matrix(
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    )


def from_matrix(matrix: Tensor, format: Format) -> Tensor:
    """The shortest way round: an angle of at most pi, and a quaternion whose w is not negative."""
    if format == "euler_xyz":
        return _euler_angles(matrix)
    xyzw = _quaternion(matrix)
    if format == "axis_angle":
        sine = xyzw[..., :3].square().sum(-1, keepdim=True).clamp(min=TINY).sqrt()
        return xyzw[..., :3] * 2 * torch.atan2(sine, xyzw[..., 3:]) / sine
    return xyzw.roll(1, -1) if format == "quaternion_wxyz" else xyzw


def to_6d(matrix: Tensor) -> Tensor:
    return matrix[..., :2, :].flatten(-2)


def from_6d(values: Tensor) -> Tensor:
    """Any six numbers, made orthonormal."""
    first, second = normalize(values[..., :3], dim=-1), values[..., 3:]
    second = normalize(second - (first * second).sum(-1, keepdim=True) * first, dim=-1)
    third = first.roll(-1, -1) * second.roll(1, -1) - first.roll(1, -1) * second.roll(-1, -1)
    return torch.stack([first, second, third], dim=-2)


def _quaternion(matrix: Tensor) -> Tensor:
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (row.unbind(-1) for row in matrix.unbind(-2))
    # Each row is a multiple of the quaternion. The longest is the most exact.
    multiples = _matrix(
        [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
        [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
    )
    longest = multiples.square().sum(-1).argmax(-1, keepdim=True) == torch.arange(4, device=matrix.device)
    xyzw = normalize((multiples * longest[..., None]).sum(-2), dim=-1)
    return torch.where(xyzw[..., 3:] < 0, -xyzw, xyzw)


def _euler_angles(matrix: Tensor) -> Tensor:
    (xx, xy, xz), (yx, yy, yz), (zx, _, _) = (row.unbind(-1) for row in matrix.unbind(-2))
    yaw = torch.atan2(yx, xx + TINY)
    cos, sin = yaw.cos(), yaw.sin()  # roll is read with the yaw undone, which holds at gimbal lock too
    roll = torch.atan2(sin * xz - cos * yz, cos * yy - sin * xy)
    return torch.stack([roll, torch.atan2(-zx, cos * xx + sin * yx), yaw], dim=-1)


def _matrix(*rows: list[Tensor]) -> Tensor:
    return torch.stack([torch.stack(row, dim=-1) for row in rows], dim=-2)
