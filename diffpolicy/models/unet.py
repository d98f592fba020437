"""The temporal UNet of Diffusion Policy (Chi et al., 2023), under the original's parameter names.

Axes: B batch, T time, C channels, G condition.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from diffpolicy.core import PaddingMode, pad, pad_to_multiple
from diffpolicy.errors import require
from diffpolicy.models.step_embedding import StepEncoder, Timestep
from diffpolicy.registry import DENOISERS

FINAL_GROUPS = 8  # the original's last block ignores n_groups


class PaddedConv1d(nn.Conv1d):
    """A centred convolution in any of core's padding modes."""

    def __init__(self, inputs: int, outputs: int, kernel_size: int, stride: int, mode: PaddingMode) -> None:
        self.mode, self.margin = mode, kernel_size // 2
        # Zeros need no padded copy: the convolution supplies them itself.
        super().__init__(
            inputs, outputs, kernel_size, stride, padding=self.margin if mode == "constant" else 0
        )

    def forward(self, x_BCT: Tensor) -> Tensor:
        if self.mode != "constant":
            x_BCT = pad(x_BCT, left=self.margin, right=self.margin, mode=self.mode)
        return super().forward(x_BCT)


class Layers:
    """Makes the layers that mix time steps, which are all that a variant of the UNet has to replace."""

    def __init__(self, kernel_size: int, padding_mode: PaddingMode) -> None:
        self.kernel_size, self.padding_mode = kernel_size, padding_mode

    def conv(self, inputs: int, outputs: int, kernel_size: int, stride: int = 1) -> nn.Module:
        require(kernel_size % 2 == 1, f"denoiser.kernel_size={kernel_size} has no centre. Use an odd size.")
        return PaddedConv1d(inputs, outputs, kernel_size, stride, self.padding_mode)

    def norm(self, groups: int, channels: int) -> nn.Module:
        return nn.GroupNorm(groups, channels)

    def upsample(self, channels: int) -> nn.Module:
        return nn.ConvTranspose1d(channels, channels, kernel_size=4, stride=2, padding=1)


class ConvBlock(nn.Module):
    """Convolution, GroupNorm, Mish."""

    def __init__(self, inputs: int, outputs: int, groups: int, layers: Layers) -> None:
        super().__init__()
        require(
            outputs % groups == 0,
            f"{outputs} channels do not split into {groups} groups. "
            f"Make the entries of denoiser.down_dims multiples of {groups}.",
        )
        convolution = layers.conv(inputs, outputs, layers.kernel_size)
        self.block = nn.Sequential(convolution, layers.norm(groups, outputs), nn.Mish())

    def forward(self, x_BCT: Tensor) -> Tensor:
        return self.block(x_BCT)


class FilmResidualBlock(nn.Module):
    """Two blocks and a shortcut. The condition scales and shifts the first block's output."""

    def __init__(self, inputs: int, outputs: int, cond_dim: int, groups: int, layers: Layers) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ConvBlock(width, outputs, groups, layers) for width in (inputs, outputs))
        # Slot 0 is the original's Mish, which the UNet applies once for all its blocks.
        self.cond_encoder = nn.Sequential(nn.Identity(), nn.Linear(cond_dim, 2 * outputs))
        self.residual_conv = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x_BCT: Tensor, activated_cond_BG: Tensor) -> Tensor:
        scale, bias = self.cond_encoder(activated_cond_BG).unsqueeze(-1).chunk(2, dim=1)
        modulated = torch.addcmul(bias, scale, self.blocks[0](x_BCT))
        return self.blocks[1](modulated) + self.residual_conv(x_BCT)


class Resample(nn.Module):
    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x_BCT: Tensor) -> Tensor:
        return self.conv(x_BCT)


@DENOISERS.register("unet")
class ConditionalUnet1D(nn.Module):
    """Denoises a sequence of any length, given the diffusion step and a condition."""

    layer_maker = Layers

    def __init__(
        self,
        input_dim: PositiveInt,
        global_cond_dim: NonNegativeInt | None = None,
        diffusion_step_embed_dim: PositiveInt = 256,
        down_dims: Sequence[PositiveInt] = (256, 512, 1024),
        kernel_size: PositiveInt = 5,
        n_groups: PositiveInt = 8,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        super().__init__()
        require(down_dims, "denoiser.down_dims is empty. Give each level's width, such as [32,64].")
        layers = self.layer_maker(kernel_size, padding_mode)
        cond_dim = diffusion_step_embed_dim + (global_cond_dim or 0)
        block = partial(FilmResidualBlock, cond_dim=cond_dim, groups=n_groups, layers=layers)
        self.padding_mode = padding_mode
        self.length_multiple = 2 ** (len(down_dims) - 1)

        self.diffusion_step_encoder = StepEncoder(diffusion_step_embed_dim)
        self.down_modules: Any = nn.ModuleList()
        for level, (inputs, width) in enumerate(pairwise([input_dim, *down_dims]), start=1):
            halve = (
                Resample(layers.conv(width, width, 3, stride=2)) if level < len(down_dims) else nn.Identity()
            )
            self.down_modules.append(nn.ModuleList([block(inputs, width), block(width, width), halve]))
        self.mid_modules = nn.ModuleList(block(down_dims[-1], down_dims[-1]) for _ in range(2))
        self.up_modules: Any = nn.ModuleList(
            nn.ModuleList([block(2 * inputs, width), block(width, width), Resample(layers.upsample(width))])
            for inputs, width in pairwise(reversed(down_dims))
        )
        self.final_conv = nn.Sequential(
            ConvBlock(down_dims[0], down_dims[0], FINAL_GROUPS, layers), nn.Conv1d(down_dims[0], input_dim, 1)
        )

    def forward(self, sample: Tensor, timestep: Timestep, global_cond: Tensor | None = None) -> Tensor:
        """`sample` (B,T,C), `timestep` a number, () or (B,), `global_cond` (B,G) -> (B,T,C)."""
        cond = nn.functional.mish(self.diffusion_step_encoder.condition(sample, timestep, global_cond))
        x_BCT, padding = pad_to_multiple(
            sample.transpose(1, 2), self.length_multiple, axes=(-1,), mode=self.padding_mode
        )
        skips = []
        for first, second, halve in self.down_modules:
            skips.append(second(first(x_BCT, cond), cond))
            x_BCT = halve(skips[-1])
        for block in self.mid_modules:
            x_BCT = block(x_BCT, cond)
        for first, second, double in self.up_modules:  # one level fewer, so the first skip goes unused
            x_BCT = double(second(first(torch.cat([x_BCT, skips.pop()], dim=1), cond), cond))
        return padding.undo(self.final_conv(x_BCT)).transpose(1, 2)
