import torch
from pydantic import NonNegativeInt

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
            self.require_column(obs, key, max(columns, default=0))

    def observe(self, obs: Observations) -> Observations:
        obs = dict(obs)
        for key, columns in self.columns.items():
            shape = obs[key].shape[2:]
            is_kept = torch.tensor([n not in columns for n in range(shape.numel())]).view(shape)
            obs[key] = obs[key] * upload(is_kept, obs[key])
        return obs
