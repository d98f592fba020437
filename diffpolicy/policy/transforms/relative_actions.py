from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from diffpolicy.core import pad
from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.angles import Angle
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy.utils.errors import require
from diffpolicy.utils.transfers import upload


@TRANSFORMS.register("relative_actions")
class RelativeActions(Transform):
    """Makes the leading action columns offsets from the newest value of the observation `anchor`.

    `columns` says how many, by default all of the anchor's. The rest, such as a gripper, stay absolute,
    and so do the columns listed in `absolute`, such as the first gripper of two arms.
    The angles in `wraps` go the short way round. A new run finds them in its data.
    """

    def __init__(
        self,
        anchor: str,
        columns: PositiveInt | None = None,
        absolute: Sequence[NonNegativeInt] = (),
        wraps: Sequence[Angle] = (),
    ) -> None:
        self.anchor, self.columns, self.absolute, self.wraps = anchor, columns, absolute, wraps

    def check(self, obs: Observations, action_dim: int) -> None:
        self.require_key(obs, self.anchor)
        width = obs[self.anchor][0, 0].numel()
        require(
            (self.columns or width) <= min(width, action_dim),
            f"'{self.anchor}' has {width} columns and the action has {action_dim}. Set the `columns` of "
            f"relative_actions to how many leading ones they share, at most {min(width, action_dim)}.",
        )
        require(
            max(self.absolute, default=0) < action_dim,
            f"relative_actions: absolute={list(self.absolute)}, but the action's columns are 0 to {action_dim - 1}.",
        )
        require(all(n < action_dim for n, _, _ in self.wraps), f"relative_actions: wraps is past {action_dim} columns.")

    def declare(self, robot: RobotSpec, columns: list[ActionColumn]) -> list[ActionColumn]:
        for column, period, middle in self.wraps:
            columns[column].declare_angle(period, middle)
        return columns

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        return _wrapped(actions - self._offset(actions, obs), [(n, period, 0) for n, period, _ in self.wraps])

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        return _wrapped(actions + self._offset(actions, obs), self.wraps)

    def _offset(self, actions: Tensor, obs: Observations) -> Tensor:
        anchor_B1W = obs[self.anchor][:, -1].reshape(actions.shape[0], 1, -1)[..., : self.columns]
        if self.absolute:
            is_relative = torch.tensor([n not in self.absolute for n in range(anchor_B1W.shape[-1])])
            anchor_B1W = anchor_B1W * upload(is_relative, actions)
        return pad(anchor_B1W, right=actions.shape[-1] - anchor_B1W.shape[-1])


def _wrapped(values: Tensor, angles: Sequence[Angle]) -> Tensor:
    """With each angle within half a period of its middle."""
    if not angles:
        return values
    columns = list(values.unbind(-1))
    for column, period, middle in angles:
        columns[column] = columns[column] - period * ((columns[column] - middle) / period).round()
    return torch.stack(columns, dim=-1)
