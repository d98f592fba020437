from dataclasses import replace

import torch

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require
from diffpolicy.utils.transfers import upload


@TRANSFORMS.register("goal")
class Goal(Transform):
    """Adds the observation `into`: the value that `key` should reach.

    With `hindsight`, training takes each demonstration to have aimed at wherever it ended, which turns
    sloppy endings into exact ones. Prediction always aims at `value`.
    """

    def __init__(self, key: str, into: str, value: list[float], hindsight: bool) -> None:
        self.key, self.into, self.value = key, into, torch.tensor(value)
        self.needs_final_obs = hindsight

    def check(self, obs: Observations, action_dim: int) -> None:
        self.require_key(obs, self.key, len(self.value))
        require(self.into not in obs, f"The goal would replace the observation '{self.into}'. Give it another name.")

    def augment(self, batch: Batch, generator: torch.Generator) -> Batch:
        if not self.needs_final_obs:
            return batch
        goal = batch.final_obs[self.key].expand_as(batch.vectors[self.key])
        return replace(batch, vectors=batch.vectors | {self.into: goal})

    def observe(self, obs: Observations) -> Observations:
        if self.into in obs:  # set by hindsight
            return obs
        return obs | {self.into: upload(self.value, obs[self.key]).expand_as(obs[self.key])}
