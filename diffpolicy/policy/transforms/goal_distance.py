from dataclasses import replace

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.policy.transforms.transform import Transform, column_of
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.transfers import upload

GoalColumn = tuple[str, NonNegativeInt, float, PositiveFloat, NonNegativeFloat]
"""A key, its column, the goal, a small distance, and an angle's period or 0."""
KEY = "goal distance"


@TRANSFORMS.register("goal_distance")
class GoalDistance(Transform):
    """Adds each column's distance to its goal, as asinh(distance / small), which keeps the last small error visible.

    Training takes each demonstration's own ending for its goal, as `goal` does with hindsight.
    """

    needs_final_obs = True

    def __init__(self, columns: list[GoalColumn]) -> None:
        self.columns = [(key, column) for key, column, *_ in columns]
        self.goal, self.small, self.period = torch.tensor([each[2:] for each in columns]).reshape(-1, 3).T

    def check(self, obs: Observations, action_dim: int) -> None:
        for key, column in self.columns:
            self.require_columns(obs, key, [column])

    def augment(self, batch: Batch, generator: torch.Generator) -> Batch:
        return replace(batch, vectors=batch.vectors | {KEY: self._gathered(batch.final_obs)})

    def observe(self, obs: Observations) -> Observations:
        values = self._gathered(obs)
        distance, period = obs.get(KEY, upload(self.goal, values)) - values, upload(self.period, values)
        distance = distance - period * (distance / period.where(period > 0, 1.0)).round()
        return obs | {KEY: torch.asinh(distance / upload(self.small, values))}

    def _gathered(self, obs: Observations) -> torch.Tensor:
        return torch.stack([column_of(obs[key], column) for key, column in self.columns], dim=-1)
