"""The baseline: the published UNet in PyTorch's stock layers, channels first, with the same parameter names."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.models.step_embedding import StepEncoder
from diffpolicy.policy import Policy


def _named(name: str, module: nn.Module) -> nn.Sequential:
    wrapper = nn.Sequential()
    wrapper.add_module(name, module)
    return wrapper


def _conv_block(inputs: int, outputs: int, size: int) -> nn.Module:
    convolution = nn.Conv1d(inputs, outputs, size, padding=size // 2)
    return _named("block", nn.Sequential(convolution, nn.GroupNorm(8, outputs), nn.Mish()))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, cond_dim: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList([_conv_block(inputs, outputs, size), _conv_block(outputs, outputs, size)])
        self.cond_encoder = nn.Sequential(nn.Mish(), nn.Linear(cond_dim, 2 * outputs))
        self.residual_conv = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x_BCT: Tensor, cond: Tensor) -> Tensor:
        scale, shift = self.cond_encoder(cond)[..., None].chunk(2, dim=1)
        return self.blocks[1](scale * self.blocks[0](x_BCT) + shift) + self.residual_conv(x_BCT)


class PlainUnet(nn.Module):
    def __init__(self, input_dim: int, global_cond_dim: int, embed_dim: int, widths: Sequence[int], size: int) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int) -> list[nn.Module]:
            return [_Residual(width, outputs, size, embed_dim + global_cond_dim) for width in (inputs, outputs)]

        halves = [_named("conv", nn.Conv1d(width, width, 3, 2, 1)) for width in widths[:-1]]
        self.diffusion_step_encoder = StepEncoder(embed_dim)
        self.down_modules: Any = nn.ModuleList(
            nn.ModuleList([*pair(*level), halve])
            for level, halve in zip(pairwise([input_dim, *widths]), [*halves, nn.Identity()], strict=True)
        )
        self.mid_modules = nn.ModuleList(pair(widths[-1], widths[-1]))
        self.up_modules: Any = nn.ModuleList(
            nn.ModuleList([*pair(2 * inputs, width), _named("conv", nn.ConvTranspose1d(width, width, 4, 2, 1))])
            for inputs, width in pairwise(reversed(widths))
        )
        self.final_conv = nn.Sequential(_conv_block(widths[0], widths[0], size), nn.Conv1d(widths[0], input_dim, 1))

    def forward(self, sample: Tensor, timestep: Tensor, global_cond: Tensor) -> Tensor:
        cond = self.diffusion_step_encoder.condition(sample, timestep, global_cond)
        x_BCT, skips = sample.transpose(1, 2), []
        for first, second, halve in self.down_modules:
            skips.append(second(first(x_BCT, cond), cond))
            x_BCT = halve(skips[-1])
        for block in self.mid_modules:
            x_BCT = block(x_BCT, cond)
        for first, second, double in self.up_modules:
            x_BCT = double(second(first(torch.cat([x_BCT, skips.pop()], dim=1), cond), cond))
        return self.final_conv(x_BCT).transpose(1, 2)


def plain_twin(policy: Policy) -> PlainUnet:
    """A copy of the policy's UNet."""
    sizes = (policy.spec.denoiser[name] for name in ("diffusion_step_embed_dim", "down_dims", "kernel_size"))
    twin = PlainUnet(policy.spec.action_dim, policy.encoder.output_dim, *sizes)
    twin.load_state_dict(policy.denoiser.state_dict())
    return twin.to(policy.device)
