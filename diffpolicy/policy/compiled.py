"""The only use of `torch.compile`: a training step's networks as one graph, and the sampler as another.

Random numbers are drawn outside both, on the CPU, so that a seed gives the same results with and without them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffpolicy.policy.sampler import Denoise, Inpainting

WARM_UPS = 3  # the first call compiles, and CUDA graphs are captured on the next ones


def compiled(function: Callable[..., Any], captures: bool) -> Callable[..., Any]:
    """If it `captures` CUDA graphs, each call overwrites the last one's results. A plugin may break the graph."""
    torch._dynamo.config.optimize_ddp = False  # which would cut the graph at each bucket of gradients
    return torch.compile(function, dynamic=False, mode="reduce-overhead" if captures else None)


class CompiledDenoise:
    """`denoise` for inputs shaped like `cond` (B,G) and `noise` (B,H,W). Other batch sizes take the plain path.

    It is compiled here and now. A chunk with nothing committed gets an empty mask, so it needs no graph of its own.
    """

    def __init__(self, denoise: Denoise, cond: Tensor, noise: Tensor) -> None:
        self._denoise, self._shape, draws = denoise, noise.shape, []

        def draw() -> Tensor:
            draws.append(noise)
            return noise

        def sample(cond: Tensor, noise: Tensor, fresh: list[Tensor], target: Tensor, mask: Tensor) -> Tensor:
            return denoise(cond, noise, fresh[::-1].pop, Inpainting(target, mask))

        denoise(cond, noise, draw, None)
        self._draws, self._sample = len(draws), compiled(sample, captures=noise.is_cuda)
        for _ in range(WARM_UPS):
            self(cond, noise, noise.clone, None)

    def __call__(
        self, cond: Tensor, noise: Tensor, fresh_noise: Callable[[], Tensor], inpainting: Inpainting | None
    ) -> Tensor:
        if noise.shape != self._shape:
            return self._denoise(cond, noise, fresh_noise, inpainting)
        # Copies, since other strides, or two arguments that share memory, would be compiled anew.
        cond, noise = cond.clone(), noise.contiguous()
        target, mask = (torch.zeros_like(noise) + each for each in inpainting or (0, 0))
        return self._sample(cond, noise, [fresh_noise() for _ in range(self._draws)], target, mask).clone()
