"""A DiT-style denoiser (Peebles and Xie, 2023): a token per action, conditioned through adaptive LayerNorm.

Axes: B batch, T time, W width.
"""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention, silu

from diffpolicy.models.step_embedding import SinusoidalEmbedding, StepEncoder, Timestep
from diffpolicy.registry import DENOISERS
from diffpolicy.utils.errors import require


class AdaptiveBranch(nn.Module):
    """A residual branch whose input the condition scales and shifts, and whose output it gates."""

    def __init__(self, branch: nn.Module, width: int, cond_dim: int) -> None:
        super().__init__()
        self.branch = branch
        self.modulation = nn.Linear(cond_dim, 3 * width)
        nn.init.zeros_(self.modulation.weight)  # each branch starts as the identity
        nn.init.zeros_(self.modulation.bias)

    def forward(self, x_BTW: Tensor, cond: Tensor) -> Tensor:
        scale, shift, gate = self.modulation(cond).unsqueeze(1).chunk(3, dim=-1)
        modulated = torch.addcmul(shift, 1 + scale, layer_norm(x_BTW, x_BTW.shape[-1:]))
        return torch.addcmul(x_BTW, gate, self.branch(modulated))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x_BTW: Tensor) -> Tensor:
        query, key, value = self.query_key_value(x_BTW).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.output(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


@DENOISERS.register("transformer")
class TransformerDenoiser(nn.Module):
    def __init__(
        self,
        input_dim: int,
        global_cond_dim: int,
        diffusion_step_embed_dim: PositiveInt = 32,
        width: PositiveInt = 48,
        depth: PositiveInt = 3,
        heads: PositiveInt = 2,
    ) -> None:
        super().__init__()
        require(width % heads == 0, f"denoiser.width={width} must be a multiple of denoiser.heads={heads}.")
        cond_dim = diffusion_step_embed_dim + global_cond_dim
        self.step_encoder = StepEncoder(diffusion_step_embed_dim)
        self.positions = SinusoidalEmbedding(width)
        self.stem = nn.Linear(input_dim, width)
        self.branches = nn.ModuleList()
        for _ in range(depth):
            feed_forward = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            self.branches.append(AdaptiveBranch(SelfAttention(width, heads), width, cond_dim))
            self.branches.append(AdaptiveBranch(feed_forward, width, cond_dim))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, input_dim))

    def forward(self, sample: Tensor, timestep: Timestep, global_cond: Tensor | None = None) -> Tensor:
        """`sample` (B,T,A) -> (B,T,A)."""
        cond = silu(self.step_encoder.condition(sample, timestep, global_cond))
        x_BTW = self.stem(sample) + self.positions(torch.arange(sample.shape[1], device=sample.device))
        for branch in self.branches:
            x_BTW = branch(x_BTW, cond)
        return self.head(x_BTW)
