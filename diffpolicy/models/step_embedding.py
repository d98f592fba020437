"""How every denoiser reads the diffusion step."""

import math

import torch
from torch import Tensor, nn

from diffpolicy.utils.errors import require

Timestep = Tensor | int | float


class SinusoidalEmbedding(nn.Module):
    """(B,) steps -> (B, dim): sines, then cosines."""

    frequencies: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        require(dim >= 4 and dim % 2 == 0, f"The step embedding needs an even size of 4 or more, not {dim}.")
        half = dim // 2
        frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / (half - 1)))
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(self, steps: Tensor) -> Tensor:
        phases = steps[:, None].to(self.frequencies) * self.frequencies
        return torch.cat([phases.sin(), phases.cos()], dim=-1)


class StepEncoder(nn.Sequential):
    def __init__(self, dim: int) -> None:
        super().__init__(SinusoidalEmbedding(dim), nn.Linear(dim, 4 * dim), nn.Mish(), nn.Linear(4 * dim, dim))

    def condition(self, sample: Tensor, timestep: Timestep, global_cond: Tensor | None) -> Tensor:
        """(B, dim + G): the embedded step, then `global_cond` (B,G). One step may serve the whole batch."""
        embedded = self(torch.as_tensor(timestep, device=sample.device).reshape(-1)).expand(sample.shape[0], -1)
        return embedded if global_cond is None else torch.cat([embedded, global_cond], dim=-1)
