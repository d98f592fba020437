import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require
from diffpolicy.utils.transfers import upload

Increment = tuple[NonNegativeInt, str, NonNegativeInt, float]
"""An action column, the key and column that it drives, and the action that moves that by one unit in a step."""
Link = tuple[str, NonNegativeInt, str, NonNegativeInt, float]
"""A key and column, the key and column that it moves with, and by how much for each unit of that."""


@TRANSFORMS.register("state_noise")
class StateNoise(Transform):
    """Displaces a training sample's vectors, alike at every step, so that the policy learns to return from nearby.

    `deviations` has the largest standard deviation for each column of a key. Each sample draws its own share of
    that, whose median is `median`. Position targets lead back as they are. The `increments` are corrected, so that
    each step takes away the share `recovery` of the displacement that is left. `links` move along, as a fingertip
    does with its hand: left behind, they would give the displacement away.
    """

    def __init__(
        self,
        deviations: dict[str, list[NonNegativeFloat]],
        median: Annotated[float, Field(gt=0, le=1)] = 0.5,
        increments: Sequence[Increment] = (),
        recovery: Annotated[float, Field(gt=0, le=1)] = 0.25,
        links: Sequence[Link] = (),
    ) -> None:
        self.deviations = {key: torch.tensor(values) for key, values in deviations.items()}
        self.power, self.increments, self.recovery = math.log(median, 0.5), increments, recovery
        self.links = links

    def check(self, obs: Observations, action_dim: int) -> None:
        for key, deviations in self.deviations.items():
            self.require_key(obs, key)
            width = obs[key][0, 0].numel()
            require(len(deviations) == width, f"state_noise needs {width} deviations for '{key}', one a column.")
        named = [(key, column) for _, key, column, _ in self.increments]
        named += [pair for link in self.links for pair in (link[:2], link[2:4])]
        for key, column in named:
            require(column < len(self.deviations.get(key, ())), f"state_noise has no deviation for '{key}'[{column}].")
        self.require_action_columns(action_dim, (each[0] for each in self.increments))

    def augment(self, batch: Batch, generator: torch.Generator) -> Batch:
        rows, actions = len(batch.actions), batch.actions.clone()
        device = actions.device
        size = torch.rand(rows, 1, generator=generator) ** self.power  # most stay close, to keep the precision
        shifts = {
            key: upload(size * each * torch.randn(rows, len(each), generator=generator), device)
            for key, each in self.deviations.items()
        }
        for key, column, leading_key, leading_column, gain in self.links:
            shifts[key][:, column] += gain * shifts[leading_key][:, leading_column]
        for action, key, column, gain in self.increments:
            now = batch.vectors[key].shape[1] - 1
            shares = upload(self.recovery * (1 - self.recovery) ** torch.arange(actions.shape[1] - now), device)
            actions[:, now:, action] -= gain * shifts[key][:, column, None] * shares
        displaced = {
            key: batch.vectors[key] + shift.view_as(batch.vectors[key][:, :1]) for key, shift in shifts.items()
        }
        return replace(batch, vectors=batch.vectors | displaced, actions=actions)
