"""Makes angles and rotations continuous, and converts rotations to and from matrices (...,3,3).

6D is a matrix's first two rows (Zhou et al., 2019).
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn.functional import normalize

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy.utils.errors import require
from diffpolicy.utils.transfers import upload

Angle = tuple[NonNegativeInt, PositiveFloat, float]
"""A column, its period, and the middle of the range that it is given in."""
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


@TRANSFORMS.register("rotation_6d")
class Rotation6d(Transform):
    """Turns rotations into six numbers that, unlike angles and quaternions, never jump.

    `actions` lists the column at which each rotation starts, and `observations` does so by key.
    """

    def __init__(
        self,
        format: Format,
        actions: Sequence[NonNegativeInt] = (),
        observations: dict[str, list[NonNegativeInt]] | None = None,
    ) -> None:
        self.format, self.width, self.actions = format, WIDTHS[format], sorted(actions)
        self.observations = {key: sorted(starts) for key, starts in (observations or {}).items()}

    def check(self, obs: Observations, action_dim: int) -> None:
        self._check_starts("the action", self.actions, action_dim)
        for key, starts in self.observations.items():
            self.require_key(obs, key)
            self._check_starts(f"'{key}'", starts, obs[key].shape[-1] if obs[key].ndim > 2 else 1)

    def declare(self, robot: RobotSpec, columns: list[ActionColumn]) -> list[ActionColumn]:
        columns = list(columns)
        for start in reversed(self.actions):
            if self.format == "euler_xyz":
                for column in columns[start : start + self.width]:
                    column.declare_angle(math.tau, 0.0)
            else:
                robot.declare_rotation(columns[start], is_quaternion=self.width == 4)
            columns[start:start] = [columns[start]] * (6 - self.width)
        return columns

    def observe(self, obs: Observations) -> Observations:
        return obs | {key: self._widened(obs[key], starts) for key, starts in self.observations.items()}

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        return self._widened(actions, self.actions)

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        starts = [start + earlier * (6 - self.width) for earlier, start in enumerate(self.actions)]
        return _replaced(actions, starts, 6, lambda values: from_matrix(from_6d(values), self.format))

    def _widened(self, values: Tensor, starts: Sequence[int]) -> Tensor:
        return _replaced(values, starts, self.width, lambda rotation: to_6d(to_matrix(rotation, self.format)))

    def _check_starts(self, name: str, starts: Sequence[int], columns: int) -> None:
        require(
            all(start + self.width <= end for start, end in zip(starts, [*starts[1:], columns], strict=False)),
            f"rotation_6d: {self.format} takes {self.width} columns, so rotations that start at {list(starts)} overlap "
            f"or run past the {columns} columns of {name}. Give each one's first column, counting from 0.",
        )


def _replaced(values: Tensor, starts: Sequence[int], width: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    for start in reversed(starts):
        parts = values[..., :start], change(values[..., start : start + width]), values[..., start + width :]
        values = torch.cat(parts, dim=-1)
    return values


@TRANSFORMS.register("angles")
class Angles(Transform):
    """Turns each angle that wraps into its sine, in its own column, and its cosine, in a new one at the end."""

    def __init__(self, actions: Sequence[Angle] = (), observations: dict[str, list[Angle]] | None = None) -> None:
        self.actions, self.observations = actions, observations or {}

    def check(self, obs: Observations, action_dim: int) -> None:
        for key, angles in self.observations.items():
            self.require_columns(obs, key, (column for column, _, _ in angles))
        self.require_action_columns(action_dim, (column for column, _, _ in self.actions))

    def declare(self, robot: RobotSpec, columns: list[ActionColumn]) -> list[ActionColumn]:
        for column, period, middle in self.actions:
            columns[column].declare_angle(period, middle)
        return columns + [columns[column] for column, _, _ in self.actions]

    def observe(self, obs: Observations) -> Observations:
        flat = {key: obs[key].reshape(*obs[key].shape[:2], -1) for key in self.observations}
        return obs | {key: _on_circle(flat[key], angles) for key, angles in self.observations.items()}

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        return _on_circle(actions, self.actions)

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        columns = list(actions.unbind(-1))
        for column, period, middle in reversed(self.actions):
            columns[column] = middle + torch.atan2(columns[column], columns.pop()) * (period / math.tau)
        return torch.stack(columns, dim=-1)


def _on_circle(values: Tensor, angles: Sequence[Angle]) -> Tensor:
    columns = list(values.unbind(-1))
    for column, period, middle in angles:
        radians = (columns[column] - middle) * (math.tau / period)
        columns[column] = radians.sin()
        columns.append(radians.cos())
    return torch.stack(columns, dim=-1)
