"""The interface of a process. Axes: B batch, T horizon, A action, G condition."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from diffpolicy.utils.transfers import constant, upload

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]
StepCount = Annotated[int, Field(gt=0, le=100_000)]
NoiseScale = Annotated[float, Field(ge=0, le=1e6)]


def stepper(
    denoiser: Denoiser, noise: Tensor, timesteps: Sequence[float], cond: Tensor
) -> Callable[[Tensor, int], Tensor]:
    """The denoiser as a function of the sample and an index into `timesteps`, by its fast path if it has one."""
    if isinstance(denoiser, InpaintingDenoiser):
        predict = stepper(denoiser.denoiser, noise, timesteps, cond)
        return lambda x, index: predict(x, index).lerp(denoiser.ideal(x, timesteps[index]), denoiser.mask)
    times = constant(timesteps, noise.device)
    if hasattr(denoiser, "for_sampling") and not torch.is_grad_enabled():
        return denoiser.for_sampling(noise, times, cond)
    return lambda x, index: denoiser(x, times[index], cond)


@dataclass(frozen=True)
class InpaintingDenoiser:
    """A denoiser whose predictions are moved, by `mask`, to those that `ideal(x, timestep)` makes."""

    denoiser: Denoiser
    ideal: Callable[[Tensor, float], Tensor]
    mask: Tensor

    def __call__(self, x: Tensor, timestep: Tensor, cond: Tensor) -> Tensor:
        return self.denoiser(x, timestep, cond).lerp(self.ideal(x, float(timestep)), self.mask)


class Process(ABC):
    inference_steps: int
    noise_scale: float

    @property
    def start_scale(self) -> float:
        """What the noise that `sample` is given has been multiplied by."""
        return self.noise_scale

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

    def inpaint(
        self,
        denoiser: Denoiser,
        cond: Tensor,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        limit: Tensor,
        inpaint_target: Tensor,
        inpaint_mask: Tensor,
    ) -> Tensor:
        """`sample`, pulled to `inpaint_target` (B,T,A) by `inpaint_mask` (B,T,1 or A), from 0 (free) to 1 (fixed).

        Each step's estimate of the clean actions is corrected, so that later steps fit the free ones to the
        fixed. A process with no `ideal_prediction` can only have its result corrected.
        """
        if type(self).ideal_prediction is Process.ideal_prediction:
            return self.sample(denoiser, cond, noise, fresh_noise, limit).lerp(inpaint_target, inpaint_mask)
        inpainting = InpaintingDenoiser(denoiser, partial(self.ideal_prediction, inpaint_target), inpaint_mask)
        return self.sample(inpainting, cond, noise, fresh_noise, limit)

    def ideal_prediction(self, clean: Tensor, x: Tensor, timestep: float) -> Tensor:
        """Optional: what the denoiser would say of the noisy `x` if it knew the `clean` actions."""
        raise NotImplementedError

    def check_limit(self, limit: float) -> None:  # noqa: B027 (most processes have nothing to check)
        """Refuse settings under which actions of this normalised magnitude could never be sampled."""

    def noised(self, actions: Tensor, generator: torch.Generator, rows: slice = slice(None)) -> list[Tensor]:
        """What `corrupt` gives for `rows` of the actions (B,T,A).

        Noise is drawn for all of them, from a CPU generator, so that a sample gets the same on any device and in any
        micro-batch.
        """
        noise = upload(torch.randn(actions.shape, generator=generator), actions)
        return [values[rows] for values in self.corrupt(actions, noise, generator)]
