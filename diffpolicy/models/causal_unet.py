"""A UNet in which no output step depends on a later input step."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt

from diffpolicy.models.unet import ConditionalUnet1D
from diffpolicy.registry import DENOISERS


@DENOISERS.register("causal_unet")
class CausalUnet1D(ConditionalUnet1D):
    """Pads in front only, and normalises each step by itself.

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
