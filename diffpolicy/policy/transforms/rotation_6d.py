import math
from collections.abc import Callable, Sequence

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.rotations import WIDTHS, Format, from_6d, from_matrix, to_6d, to_matrix
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy.utils.errors import require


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
