"""A UNet in which no output step depends on a later input step."""

from collections.abc import Sequence

from pydantic import PositiveInt
from torch import Tensor, nn

from diffpolicy.core import CausalConv1d, PaddingMode
from diffpolicy.errors import require
from diffpolicy.models.unet import ConditionalUnet1D, Layers
from diffpolicy.registry import DENOISERS

CAUSAL_MODES = {"constant": "zeros", "replicate": "replicate", "edge": "replicate", "auto": "replicate"}


class StepwiseNorm(nn.LayerNorm):
    """Normalises each time step of (B,C,T) by itself: statistics taken across time would leak the future."""

    def forward(self, x_BCT: Tensor) -> Tensor:
        return super().forward(x_BCT.transpose(1, 2)).transpose(1, 2)


class CausalLayers(Layers):
    def conv(self, inputs: int, outputs: int, kernel_size: int, stride: int = 1) -> nn.Module:
        require(
            self.padding_mode in CAUSAL_MODES,
            f"denoiser.padding_mode={self.padding_mode} copies later steps to the front, which is not causal. "
            "Use constant or replicate.",
        )
        mode = CAUSAL_MODES[self.padding_mode]
        return CausalConv1d(inputs, outputs, kernel_size, stride, padding="causal", padding_mode=mode)

    def norm(self, groups: int, channels: int) -> nn.Module:
        # One group: a single step has too few values for several to have steady statistics.
        return StepwiseNorm(channels)

    def upsample(self, channels: int) -> nn.Module:
        # Coarse step j has seen fine steps up to 2j, so it may feed both 2j and 2j + 1.
        return nn.ConvTranspose1d(channels, channels, kernel_size=2, stride=2)


@DENOISERS.register("causal_unet")
class CausalUnet1D(ConditionalUnet1D):
    layer_maker = CausalLayers

    def __init__(
        self,
        input_dim: int,
        global_cond_dim: int,
        diffusion_step_embed_dim: PositiveInt,
        down_dims: Sequence[PositiveInt],
        kernel_size: PositiveInt,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        super().__init__(
            input_dim, global_cond_dim, diffusion_step_embed_dim, down_dims, kernel_size, 1, padding_mode
        )
