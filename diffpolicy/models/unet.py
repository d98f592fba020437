"""The temporal UNet of Diffusion Policy (Chi et al., 2023), under the original's parameter names, and two variants.

Activations are channels-last throughout. Axes: B batch, T time, C channels, G condition.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import mish

from diffpolicy.core import FusedConv1d, Padding, PaddingMode, pad_to_multiple
from diffpolicy.models.step_embedding import StepEncoder, Timestep
from diffpolicy.registry import DENOISERS
from diffpolicy.utils.errors import require

Conv = partial[FusedConv1d]
"""Makes a convolution from its input and output widths."""


class ConvBlock(nn.Module):
    """Convolution, GroupNorm, Mish."""

    def __init__(self, inputs: int, outputs: int, groups: int, conv: Conv) -> None:
        super().__init__()
        require(outputs % groups == 0, f"denoiser.down_dims has {outputs}. Make its entries multiples of {groups}.")
        self.block = nn.ModuleList([conv(inputs, outputs), nn.GroupNorm(groups, outputs)])

    def forward(self, x: Tensor, film: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        conv, norm = self.block
        return conv(x, norm, film, residual)


class FilmResidualBlock(nn.Module):
    """Two blocks and a shortcut. `film`, which `cond_encoder` makes, scales and shifts the first one's output."""

    def __init__(self, inputs: int, outputs: int, cond_dim: int, groups: int, conv: Conv) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ConvBlock(width, outputs, groups, conv) for width in (inputs, outputs))
        # Slot 0 is the original's Mish, which the UNet applies once for all its blocks.
        self.cond_encoder = nn.Sequential(nn.Identity(), nn.Linear(cond_dim, 2 * outputs))
        self.residual_conv = FusedConv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, film: Tensor) -> Tensor:
        first, second = self.blocks
        return second(first(x, film), residual=self.residual_conv(x))


class Resample(nn.Module):
    def __init__(self, conv: FusedConv1d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.conv(x, residual=residual)


@DENOISERS.register("unet")
class ConditionalUnet1D(nn.Module):
    """Denoises a sequence of any length, given the diffusion step and a condition."""

    causal = False
    final_groups = 8  # the original's last block ignores n_groups

    def __init__(
        self,
        input_dim: int,
        global_cond_dim: int | None = None,
        diffusion_step_embed_dim: PositiveInt = 256,
        down_dims: Sequence[PositiveInt] = (256, 512, 1024),
        kernel_size: PositiveInt = 5,
        n_groups: PositiveInt = 8,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        super().__init__()
        require(down_dims, "denoiser.down_dims is empty. Give each level's width, such as [32,64].")
        conv = partial(FusedConv1d, kernel_size=kernel_size, mode=padding_mode, causal=self.causal)
        halve = partial(conv, kernel_size=3, stride=2)
        double = partial(conv, kernel_size=4, stride=2, mode="constant", transposed=True)
        cond_dim = diffusion_step_embed_dim + (global_cond_dim or 0)
        block = partial(FilmResidualBlock, cond_dim=cond_dim, groups=n_groups, conv=conv)
        self.padding_mode = padding_mode
        self.length_multiple = 2 ** (len(down_dims) - 1)

        self.diffusion_step_encoder = StepEncoder(diffusion_step_embed_dim)
        self.down_modules: Any = nn.ModuleList()
        for level, (inputs, width) in enumerate(pairwise([input_dim, *down_dims]), start=1):
            resample = Resample(halve(width, width)) if level < len(down_dims) else nn.Identity()
            self.down_modules.append(nn.ModuleList([block(inputs, width), block(width, width), resample]))
        self.mid_modules = nn.ModuleList(block(down_dims[-1], down_dims[-1]) for _ in range(2))
        self.up_modules: Any = nn.ModuleList(
            nn.ModuleList([block(2 * inputs, width), block(width, width), Resample(double(width, width))])
            for inputs, width in pairwise(reversed(down_dims))
        )
        self.final_conv = nn.Sequential(
            ConvBlock(down_dims[0], down_dims[0], self.final_groups, conv),
            FusedConv1d(down_dims[0], input_dim, 1),
        )

    def forward(self, sample: Tensor, timestep: Timestep, global_cond: Tensor | None = None) -> Tensor:
        """`sample` (B,T,C), `timestep` a number, () or (B,), `global_cond` (B,G) -> (B,T,C)."""
        cond = mish(self.diffusion_step_encoder.condition(sample, timestep, global_cond))
        x, padding = self.pad(sample)
        return padding.undo(self.denoise(x, (film(cond) for film in self.films())))

    def films(self) -> list[Any]:
        """Each block's FiLM layer, in the order that the blocks run."""
        down, up = (
            [b for first, second, _ in half for b in (first, second)] for half in (self.down_modules, self.up_modules)
        )
        return [block.cond_encoder[1] for block in (*down, *self.mid_modules, *up)]

    def pad(self, sample: Tensor) -> tuple[Tensor, Padding]:
        return pad_to_multiple(sample, self.length_multiple, axes=(1,), mode=self.padding_mode)

    def denoise(self, x: Tensor, films: Iterator[Tensor]) -> Tensor:
        """The padded sample (B,T,C) and each block's FiLM (B,2C) -> (B,T,C)."""
        skips = []
        for first, second, halve in self.down_modules:
            skips.append(second(first(x, next(films)), next(films)))
            x = halve(skips[-1])
        for block in self.mid_modules:
            x = block(x, next(films))
        for first, second, double in self.up_modules:
            x = second(first(torch.cat([x, skips.pop()], dim=-1), next(films)), next(films))
            # The original leaves the first skip unused. Causal halving cannot show an odd step its own
            # input, so there that skip has to.
            x = double(x, residual=skips[0] if self.causal and len(skips) == 1 else None)
        return self.final_conv(x)


@DENOISERS.register("causal_unet")
class CausalUnet1D(ConditionalUnet1D):
    """No output step depends on a later input step: it pads in front only, and normalises each step by itself.

    Halving makes coarse step j from fine steps up to 2j, and doubling hands it to steps 2j and later.
    """

    causal = True
    final_groups = 1  # everywhere: one step has too few values for several groups to have steady statistics

    def __init__(
        self,
        input_dim: int,
        global_cond_dim: int,
        diffusion_step_embed_dim: PositiveInt,
        down_dims: Sequence[PositiveInt],
        kernel_size: PositiveInt,
        padding_mode: Literal["constant", "replicate", "edge"] = "constant",
    ) -> None:
        groups = self.final_groups
        super().__init__(
            input_dim, global_cond_dim, diffusion_step_embed_dim, down_dims, kernel_size, groups, padding_mode
        )


@DENOISERS.register("inpainting_unet")
class InpaintingUnet1D(nn.Module):
    """Denoises actions and observations together. The known observations are written over the sample's first steps.

    They are its last `observed` columns, for which the transform `append_observation` makes room. The original's
    published Push-T keypoint policies are conditioned in this way.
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
