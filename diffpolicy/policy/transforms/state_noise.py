import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.policy.transforms.transform import Transform, column_of
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require

Increment = tuple[NonNegativeInt, str, NonNegativeInt, float]
"""An action column, the key and column that it drives, and the action that moves that by one unit in a step."""


@TRANSFORMS.register("state_noise")
class StateNoise(Transform):
    """Displaces a training sample's vectors, alike at every step, so that the policy learns to return from nearby.

    `deviations` has the largest standard deviation for each column of a key. Each sample draws its own share of
    that, whose median is `median`. Position targets lead back as they are. The `increments` are corrected, so that
    each step takes away the share `recovery` of the displacement that is left.
    """

    def __init__(
        self,
        deviations: dict[str, list[NonNegativeFloat]],
        median: Annotated[float, Field(gt=0, le=1)] = 0.5,
        increments: Sequence[Increment] = (),
        recovery: Annotated[float, Field(gt=0, le=1)] = 0.25,
    ) -> None:
        self.deviations = {key: torch.tensor(values) for key, values in deviations.items()}
        self.power, self.increments, self.recovery = math.log(median, 0.5), increments, recovery

    def check(self, obs: Observations, action_dim: int) -> None:
        for key, deviations in self.deviations.items():
            self.require_key(obs, key)
            width = obs[key][0, 0].numel()
            require(len(deviations) == width, f"state_noise needs {width} deviations for '{key}', one a column.")
        for action, key, column, _ in self.increments:
            fits = action < action_dim and column < len(self.deviations.get(key, ()))
            require(fits, f"state_noise: action {action} and '{key}'[{column}] are no pair of displaced columns.")

    def augment(self, batch: Batch, generator: torch.Generator) -> Batch:
        rows, vectors, actions, shifts = len(batch.actions), dict(batch.vectors), batch.actions.clone(), {}
        size = torch.rand(rows, 1, generator=generator) ** self.power  # most stay close, to keep the precision
        for key, deviations in self.deviations.items():
            noise = size * deviations * torch.randn(rows, len(deviations), generator=generator)
            shifts[key] = noise.view_as(vectors[key][:, :1])
            vectors[key] = vectors[key] + shifts[key]
        for action, key, column, gain in self.increments:
            now = vectors[key].shape[1] - 1
            shares = self.recovery * (1 - self.recovery) ** torch.arange(actions.shape[1] - now)
            actions[:, now:, action] -= gain * column_of(shifts[key], column) * shares
        return replace(batch, vectors=vectors, actions=actions)
