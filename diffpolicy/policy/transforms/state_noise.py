from dataclasses import replace

import torch
from pydantic import NonNegativeFloat

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require


@TRANSFORMS.register("state_noise")
class StateNoise(Transform):
    """Shifts a training sample's vectors by Gaussian noise, alike at every step, and leaves its actions.

    The policy cannot then tell demonstrations apart by their last digits, and learns to return to them from nearby.
    `deviations` has one for each column of a key.
    """

    def __init__(self, deviations: dict[str, list[NonNegativeFloat]]) -> None:
        self.deviations = {key: torch.tensor(values) for key, values in deviations.items()}

    def check(self, obs: Observations, action_dim: int) -> None:
        for key, deviations in self.deviations.items():
            self.require_key(obs, key)
            width = obs[key][0, 0].numel()
            require(
                len(deviations) == width, f"state_noise needs a deviation for each of the {width} columns of '{key}'."
            )

    def augment(self, batch: Batch, generator: torch.Generator) -> Batch:
        vectors = dict(batch.vectors)
        for key, deviations in self.deviations.items():
            noise = torch.randn(len(batch.actions), len(deviations), generator=generator) * deviations
            vectors[key] = vectors[key] + noise.view_as(vectors[key][:, :1])
        return replace(batch, vectors=vectors)
