"""The interface of a transform. Axes: B batch, T observation steps, H horizon, A action."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy.utils.errors import require, suggest
from diffpolicy.utils.transfers import upload


def row_chooser(batch: Batch, probability: float, generator: torch.Generator) -> Callable[[Tensor, Tensor], Tensor]:
    """Draw rows of the batch once. `choose(changed, original)` takes those rows from `changed`, for any key."""
    chosen = upload(torch.rand(len(batch.actions), generator=generator) < probability, batch.actions.device)
    return lambda changed, original: torch.where(chosen.view(-1, *[1] * (original.ndim - 1)), changed, original)


def column_of(values: Tensor, column: int) -> Tensor:
    """(B,T,...) -> (B,T): one of the flattened values."""
    return values.reshape(*values.shape[:2], -1)[..., column]


class Transform:
    """Each method does nothing until it is overridden. `obs` holds vectors (B,T,...) as they reach this transform."""

    needs_final_obs = False
    """Whether `augment` reads `batch.final_obs`."""

    def check(self, obs: Observations, action_dim: int) -> None:
        """Refuse observations or actions of the wrong keys or shapes."""

    def augment(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Change a training batch, before the other methods see it."""
        return batch

    def observe(self, obs: Observations) -> Observations:
        return obs

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        """Actions (B,H,A) into the form that the policy learns."""
        return actions

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        """The inverse of `encode`."""
        return actions

    def declare(self, robot: RobotSpec, columns: list[ActionColumn]) -> list[ActionColumn]:
        """Write into `robot` what the settings tell of it, such as that a column is an angle.

        `columns` has the robot's column behind each of the action's, as they reach `encode`. Return them as they leave.
        """
        return columns

    def require_action_columns(self, action_dim: int, columns: Iterable[int]) -> None:
        fits = max(columns, default=0) < action_dim
        require(fits, f"{type(self).__name__}: the action's columns are 0 to {action_dim - 1}.")

    def require_columns(self, obs: Observations, key: str, columns: Iterable[int]) -> None:
        self.require_key(obs, key)
        for column in columns:
            require(column < obs[key][0, 0].numel(), f"{type(self).__name__}: '{key}' has no column {column}.")

    def require_key(self, obs: Observations, key: str, width: int | None = None) -> None:
        name = type(self).__name__
        require(key in obs, f"The transform {name} needs the observation '{key}'. {suggest(key, obs)}")
        shape = tuple(obs[key].shape[2:])
        require(
            width is None or shape[-1:] == (width,),
            f"The transform {name} needs {width} numbers on the last axis of '{key}', whose shape is {shape}. "
            "For other data, give data.path alone.",
        )
