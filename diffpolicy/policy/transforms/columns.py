"""Zeroes columns of an observation, or appends one to the actions."""

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.transfers import upload


@TRANSFORMS.register("ignore_columns")
class IgnoreColumns(Transform):
    """Sets columns of observations to zero. The robot still sends them, as it recorded them."""

    def __init__(self, columns: dict[str, list[NonNegativeInt]]) -> None:
        self.columns = columns

    def check(self, obs: Observations, action_dim: int) -> None:
        for key, columns in self.columns.items():
            self.require_columns(obs, key, columns)

    def observe(self, obs: Observations) -> Observations:
        obs = dict(obs)
        for key, columns in self.columns.items():
            shape = obs[key].shape[2:]
            is_kept = torch.tensor([n not in columns for n in range(shape.numel())]).view(shape)
            obs[key] = obs[key] * upload(is_kept, obs[key])
        return obs


@TRANSFORMS.register("append_observation")
class AppendObservation(Transform):
    """Widens the actions by the vector `key`, for `inpainting_unet`. Past the history, the newest value repeats."""

    def __init__(self, key: str) -> None:
        self.key = key

    def check(self, obs: Observations, action_dim: int) -> None:
        self.require_key(obs, self.key)

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        history = obs[self.key].flatten(2)
        steps = torch.arange(actions.shape[1], device=history.device).clamp(max=history.shape[1] - 1)
        return torch.cat([actions, history[:, steps]], dim=-1)

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        return actions[..., : -obs[self.key].flatten(2).shape[-1]]
