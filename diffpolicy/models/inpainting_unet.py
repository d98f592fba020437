"""The original's other way to condition, which its published Push-T keypoint policies use."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from diffpolicy.models.step_embedding import Timestep
from diffpolicy.models.unet import ConditionalUnet1D
from diffpolicy.registry import DENOISERS
from diffpolicy.utils.errors import require


@DENOISERS.register("inpainting_unet")
class InpaintingUnet1D(nn.Module):
    """Denoises actions and observations together. The known observations are written over the sample's first steps.

    They are its last `observed` columns, for which the transform `append_observation` makes room.
    """

    def __init__(
        self,
        input_dim: int,
        global_cond_dim: int,
        observed: PositiveInt,
        diffusion_step_embed_dim: PositiveInt,
        down_dims: Sequence[PositiveInt],
        kernel_size: PositiveInt,
        n_groups: PositiveInt,
    ) -> None:
        super().__init__()
        self.observed = observed
        self.unet = ConditionalUnet1D(input_dim, None, diffusion_step_embed_dim, down_dims, kernel_size, n_groups)

    def forward(self, sample: Tensor, timestep: Timestep, global_cond: Tensor) -> Tensor:
        return self.unet(self.inpaint(sample, global_cond), timestep)

    def inpaint(self, sample: Tensor, global_cond: Tensor) -> Tensor:
        require(
            sample.shape[-1] > self.observed and global_cond.shape[-1] % self.observed == 0,
            "inpainting_unet needs its observation as it is: keep policy.obs_mlp=[] and the append_observation "
            "transform.",
        )
        known = global_cond.unflatten(1, (global_cond.shape[-1] // self.observed, self.observed)).to(sample.dtype)
        observations = torch.cat([known, sample[:, known.shape[1] :, -self.observed :]], dim=1)
        return torch.cat([sample[..., : -self.observed], observations], dim=-1)
