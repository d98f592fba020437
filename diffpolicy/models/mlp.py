"""A residual MLP over the flattened action chunk: the fastest denoiser on a CPU."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from diffpolicy.models.step_embedding import StepEncoder, Timestep
from diffpolicy.registry import DENOISERS


@DENOISERS.register("mlp")
class MlpDenoiser(nn.Module):
    def __init__(
        self,
        input_dim: int,
        global_cond_dim: int,
        horizon: PositiveInt,
        diffusion_step_embed_dim: PositiveInt = 32,
        width: PositiveInt = 128,
        depth: PositiveInt = 4,
    ) -> None:
        super().__init__()
        cond_dim = diffusion_step_embed_dim + global_cond_dim
        self.step_encoder = StepEncoder(diffusion_step_embed_dim)
        self.stem = nn.Linear(horizon * input_dim + cond_dim, width)
        self.films = nn.ModuleList(nn.Linear(cond_dim, 2 * width) for _ in range(depth))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, horizon * input_dim))

    def forward(self, sample: Tensor, timestep: Timestep, global_cond: Tensor | None = None) -> Tensor:
        """`sample` (B,horizon,A) -> (B,horizon,A)."""
        cond = self.step_encoder.condition(sample, timestep, global_cond)
        x = self.stem(torch.cat([sample.flatten(1), cond], dim=-1))
        for film, block in zip(self.films, self.blocks, strict=True):
            scale, shift = film(cond).chunk(2, dim=-1)
            x = x + block(torch.addcmul(shift, 1 + scale, nn.functional.layer_norm(x, x.shape[-1:])))
        return self.head(x).reshape(sample.shape)
