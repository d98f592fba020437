from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import Transform, column_of
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require

Pair = tuple[NonNegativeInt, str, NonNegativeInt, float]
"""An action column, the key and column that it drives, and the action for one unit of that."""


@TRANSFORMS.register("relative_targets")
class RelativeTargets(Transform):
    """Makes position targets offsets from their joints' newest readings, in whatever key, order and unit those come.

    The next few offsets are small, so normalising them gives the network a far finer scale than the joint's range.
    """

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.pairs = pairs

    def check(self, obs: Observations, action_dim: int) -> None:
        for action, key, column, _ in self.pairs:
            self.require_column(obs, key, column)
            require(action < action_dim, f"relative_targets: the action's columns are 0 to {action_dim - 1}.")

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        return actions - self._readings(actions, obs)

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        return actions + self._readings(actions, obs)

    def _readings(self, actions: Tensor, obs: Observations) -> Tensor:
        """(B,1,A) in the actions' units, and 0 for the columns that stay absolute."""
        columns = [torch.zeros_like(actions[:, 0, 0])] * actions.shape[-1]
        for action, key, column, gain in self.pairs:
            columns[action] = gain * column_of(obs[key], column)[:, -1]
        return torch.stack(columns, dim=-1)[:, None]
