from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import Transform, column_of
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require

Sum = tuple[float, list[tuple[float, str, NonNegativeInt]]]
"""A constant, and the terms to add to it: a weight, a key and its column."""


@TRANSFORMS.register("linear")
class Linear(Transform):
    """Adds observations whose columns are weighted sums of other columns, such as differences or other units.

    Each of `actions` is a column, a gain and an offset. These columns are converted, and moved to the front.
    """

    def __init__(
        self, observations: dict[str, list[Sum]], actions: Sequence[tuple[NonNegativeInt, float, float]] = ()
    ) -> None:
        self.observations, self.actions = observations, actions

    def check(self, obs: Observations, action_dim: int) -> None:
        for into, sums in self.observations.items():
            require(into not in obs, f"linear would replace the observation '{into}'. Give it another name.")
            for _, key, column in (term for _, terms in sums for term in terms):
                self.require_column(obs, key, column)
        columns = {column for column, gain, _ in self.actions if gain and column < action_dim}
        require(
            len(columns) == len(self.actions), f"linear: actions need distinct columns below {action_dim}, and gains."
        )

    def observe(self, obs: Observations) -> Observations:
        def total(constant: float, terms: list[tuple[float, str, int]]) -> Tensor:
            return (
                torch.stack([weight * column_of(obs[key], column) for weight, key, column in terms]).sum(0) + constant
            )

        return obs | {
            into: torch.stack([total(*each) for each in sums], -1) for into, sums in self.observations.items()
        }

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        if not self.actions:
            return actions
        columns = dict(enumerate(actions.unbind(-1)))
        leading = [columns.pop(column) * gain + offset for column, gain, offset in self.actions]
        return torch.stack([*leading, *columns.values()], dim=-1)

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        if not self.actions:
            return actions
        columns = list(actions.unbind(-1))
        restored = {column: (columns.pop(0) - offset) / gain for column, gain, offset in self.actions}
        for column in sorted(restored):
            columns.insert(column, restored[column])
        return torch.stack(columns, dim=-1)
