"""The interface of a process. Axes: B batch, T horizon, A action, G condition."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from diffpolicy.core import masked_mean

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]


def stepper(denoiser: Denoiser, noise: Tensor, timesteps: Tensor, cond: Tensor) -> Callable[[Tensor, int], Tensor]:
    """The denoiser as a function of the sample and an index into `timesteps`, by its fast path if it has one."""
    timesteps = timesteps.to(noise.device)
    if hasattr(denoiser, "for_sampling") and not torch.is_grad_enabled():
        return denoiser.for_sampling(noise, timesteps, cond)
    return lambda x, index: denoiser(x, timesteps[index], cond)


class Process(ABC):
    inference_steps: int
    noise_scale: float

    @abstractmethod
    def corrupt(self, actions: Tensor, noise: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Draw a noise level for each row: the noisy actions (B,T,A), the timestep (B,) and the target (B,T,A)."""

    @abstractmethod
    def sample(
        self,
        denoiser: Denoiser,
        cond: Tensor,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        limit: Tensor,
    ) -> Tensor:
        """Turn `noise` (B,T,A) into normalised actions.

        A stochastic sampler calls `fresh_noise` for more. `limit` is the largest magnitude among the
        normalised training actions, for samplers that clip.
        """

    def check_limit(self, limit: float) -> None:  # noqa: B027 (most processes have nothing to check)
        """Refuse settings under which actions of this normalised magnitude could never be sampled."""

    def loss(
        self,
        denoiser: Denoiser,
        actions: Tensor,
        cond: Tensor,
        generator: torch.Generator,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Mean squared error over the steps that `mask` (B,T) keeps. The generator is a CPU one on any device."""
        noise = torch.randn(actions.shape, generator=generator).to(actions)
        noisy, timestep, target = self.corrupt(actions, noise, generator)
        errors = (denoiser(noisy, timestep, cond) - target).square()
        return errors.mean() if mask is None else masked_mean(errors, mask)
