import math
from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy.utils.errors import require

Angle = tuple[NonNegativeInt, PositiveFloat, float]
"""A column, its period, and the middle of the range that it is given in."""


@TRANSFORMS.register("angles")
class Angles(Transform):
    """Turns each angle that wraps into its sine, in its own column, and its cosine, in a new one at the end."""

    def __init__(self, actions: Sequence[Angle] = (), observations: dict[str, list[Angle]] | None = None) -> None:
        self.actions, self.observations = actions, observations or {}

    def check(self, obs: Observations, action_dim: int) -> None:
        for key, angles in self.observations.items():
            self.require_column(obs, key, max((column for column, _, _ in angles), default=0))
        require(
            all(column < action_dim for column, _, _ in self.actions), f"angles: actions have {action_dim} columns."
        )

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
