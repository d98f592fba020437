import torch
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS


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
