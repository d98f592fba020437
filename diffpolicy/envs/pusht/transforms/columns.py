"""Brings a dataset's columns into the layout that the planar transforms expect."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import Transform, column_of
from diffpolicy.registry import TRANSFORMS
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy.utils.errors import require
from diffpolicy.utils.transfers import upload


@TRANSFORMS.register("split")
class Split(Transform):
    """Cuts the vector `key` into named parts of the given widths, for later transforms to refer to."""

    def __init__(self, key: str, into: dict[str, PositiveInt]) -> None:
        self.key, self.into = key, into

    def check(self, obs: Observations, action_dim: int) -> None:
        self.require_key(obs, self.key, sum(self.into.values()))

    def observe(self, obs: Observations) -> Observations:
        rest = dict(obs)
        parts = rest.pop(self.key).split(list(self.into.values()), dim=-1)
        return rest | dict(zip(self.into, parts, strict=True))


@TRANSFORMS.register("affine")
class Affine(Transform):
    """Gathers columns and changes their units, as gain * value + offset, for transforms that expect a layout.

    Each of `observations` is a new key, whose columns are [key, column, gain, offset]. Each of `actions` is
    [column, gain, offset], and these move to the front.
    """

    def __init__(
        self,
        observations: dict[str, list[tuple[str, NonNegativeInt, float, float]]],
        actions: Sequence[tuple[NonNegativeInt, float, float]] = (),
    ) -> None:
        self.observations, self.actions = observations, actions
        self._units = {into: torch.tensor([c[2:] for c in each]).t().unbind() for into, each in observations.items()}

    def check(self, obs: Observations, action_dim: int) -> None:
        for into, columns in self.observations.items():
            require(columns and into not in obs, f"affine: '{into}' needs columns, and a name that is not taken.")
            for key, column, _, _ in columns:
                self.require_columns(obs, key, [column])
        valid = {column for column, gain, _ in self.actions if gain and column < action_dim}
        require(
            len(valid) == len(self.actions), f"affine: actions need gains, and distinct columns below {action_dim}."
        )

    def declare(self, robot: RobotSpec, columns: list[ActionColumn]) -> list[ActionColumn]:
        leading = [column for column, _, _ in self.actions]
        return [columns[n] for n in leading] + [each for n, each in enumerate(columns) if n not in leading]

    def observe(self, obs: Observations) -> Observations:
        added = {}
        for into, columns in self.observations.items():
            values = torch.stack([column_of(obs[key], column) for key, column, _, _ in columns], dim=-1)
            gains, offsets = self._units[into]
            added[into] = values * upload(gains, values) + upload(offsets, values)
        return obs | added

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        columns = dict(enumerate(actions.unbind(-1)))
        leading = [columns.pop(column) * gain + offset for column, gain, offset in self.actions]
        return torch.stack([*leading, *columns.values()], dim=-1)

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        columns = list(actions.unbind(-1))
        restored = {column: (columns.pop(0) - offset) / gain for column, gain, offset in self.actions}
        for column in sorted(restored):
            columns.insert(column, restored[column])
        return torch.stack(columns, dim=-1)
