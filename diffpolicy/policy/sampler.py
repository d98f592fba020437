"""The interface of a sampler, which chooses a policy's chunk among several. Axes: B batch, H horizon."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from diffpolicy.policy.preprocessor import EncodedObs, Preprocessor


class Inpainting(NamedTuple):
    """What a sample (B,H,W) is held to, and by how much: from 0 for free to 1 for fixed."""

    target: Tensor
    mask: Tensor


Denoise = Callable[[Tensor, Tensor, Callable[[], Tensor], Inpainting | None], Tensor]
"""The condition, the starting noise, a source of fresh noise and any inpainting -> one sample a row."""


class Sampler(nn.Module):
    """It is built from the policy's spec, each key's (steps, features), the width of a sample, and its settings."""

    def forward(
        self,
        denoise: Denoise,
        preprocessor: Preprocessor,
        encoded: EncodedObs,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        inpainting: Inpainting | None,
    ) -> Tensor:
        """One sample (B,H,W) a row, as the denoiser sees it."""
        raise NotImplementedError
