"""The temporal UNet of Diffusion Policy (Chi et al., 2023), under the original's parameter names.

Activations are channels-last throughout. Axes: B batch, T time, C channels, G condition.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import linear, mish

from diffpolicy.core import FusedConv1d, Padding, PaddingMode, pad_to_multiple
from diffpolicy.core.fused.memo import memo_for
from diffpolicy.core.fused.program import Program, join_channels
from diffpolicy.core.fused.tracing import is_customised, program_for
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
        self._as_built = list(self.modules())[1:]
        self._film_layers = self._films()
        self._table_width = sum(film.out_features for film in self._film_layers)

    def forward(self, sample: Tensor, timestep: Timestep, global_cond: Tensor | None = None) -> Tensor:
        """`sample` (B,T,C), `timestep` a number, () or (B,), `global_cond` (B,G) -> (B,T,C)."""
        cond = mish(self.diffusion_step_encoder.condition(sample, timestep, global_cond))
        x, padding = self._padded(sample)
        if not (program := self._program(x)):
            return padding.undo(self._denoise(x, (film(cond) for film in self._films())))
        return padding.undo(program(x, linear(cond, *self._joined_films())))

    def for_sampling(self, sample: Tensor, timesteps: Tensor, global_cond: Tensor) -> Callable[[Tensor, int], Tensor]:
        """`forward` as a function of the sample and an index into `timesteps` (S,), without gradients.

        FiLM is linear, so the steps' share and the observation's are each computed once and then only
        added. Each result is overwritten by the next.
        """
        x, padding = self._padded(sample.contiguous())
        program = self._program(x)
        if type(self).forward is not ConditionalUnet1D.forward or (not program and is_customised(self, self._as_built)):
            return lambda sample, index: self(sample, timesteps[index], global_cond)
        terms = partial(self._film_terms, timesteps)
        sources = self.diffusion_step_encoder, *self._film_layers
        step_shares, cond_weight = memo_for(program, sources).get(timesteps.tolist(), terms) if program else terms()
        cond_share = linear(mish(global_cond), cond_weight)
        table = torch.empty_like(cond_share)
        denoise = program.bind(x, table) if program else partial(self._denoise_by_table, x, table)

        def step(sample: Tensor, index: int) -> Tensor:
            x.copy_(sample if sample.shape == x.shape else self._padded(sample)[0])
            torch.add(cond_share, step_shares[index], out=table)
            return padding.undo(denoise())

        return step

    def _films(self) -> list[Any]:
        """Each block's FiLM layer, in the order that the blocks run."""
        down, up = (
            [b for first, second, _ in half for b in (first, second)] for half in (self.down_modules, self.up_modules)
        )
        return [block.cond_encoder[1] for block in (*down, *self.mid_modules, *up)]

    def _joined_films(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of all FiLM layers as one."""
        weights, biases = zip(*((film.weight, film.bias) for film in self._film_layers), strict=True)
        return torch.cat(weights), torch.cat(biases)

    def _film_terms(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Each timestep's share of the table, and the weight that gives an observation's."""
        steps, (weight, bias) = mish(self.diffusion_step_encoder(timesteps)), self._joined_films()
        return linear(steps, weight[:, : steps.shape[1]], bias), weight[:, steps.shape[1] :].contiguous()

    def _program(self, x: Tensor) -> Program | None:
        """`_denoise_by_table` in one call to the CPU kernel, where that can be."""
        return program_for(self, self._as_built, self._denoise_by_table, x, (self._table_width,))

    def _denoise_by_table(self, x: Tensor, table: Tensor) -> Tensor:
        return self._denoise(x, iter(table.split([film.out_features for film in self._film_layers], dim=1)))

    def _padded(self, sample: Tensor) -> tuple[Tensor, Padding]:
        return pad_to_multiple(sample, self.length_multiple, axes=(1,), mode=self.padding_mode)

    def _denoise(self, x: Tensor, films: Iterator[Tensor]) -> Tensor:
        skips = []
        for first, second, halve in self.down_modules:
            skips.append(second(first(x, next(films)), next(films)))
            x = halve(skips[-1])
        for block in self.mid_modules:
            x = block(x, next(films))
        for first, second, double in self.up_modules:
            x = second(first(join_channels(x, skips.pop()), next(films)), next(films))
            # The original leaves the first skip unused. Causal halving cannot show an odd step its own
            # input, so there that skip has to.
            x = double(x, residual=skips[0] if self.causal and len(skips) == 1 else None)
        return self.final_conv(x)
