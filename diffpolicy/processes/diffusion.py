"""Denoising diffusion under diffusers' DDPMScheduler."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from diffpolicy.errors import require
from diffpolicy.processes.process import Denoiser, Process
from diffpolicy.registry import PROCESSES


@PROCESSES.register("diffusion")
class Diffusion(Process):
    def __init__(
        self,
        num_train_timesteps: PositiveInt,
        beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear"],
        prediction_type: Literal["epsilon", "v_prediction", "sample"],
        clip_sample: bool,
        clip_sample_range: PositiveFloat | None,
        sampler: Literal["ddim", "ddpm"],
        inference_steps: PositiveInt,
        noise_scale: NonNegativeFloat,
    ) -> None:
        require(
            inference_steps <= num_train_timesteps,
            f"process.inference_steps={inference_steps} is more than the {num_train_timesteps} noise levels "
            f"trained on. Use at most {num_train_timesteps}.",
        )
        from diffusers import DDPMScheduler  # seconds to import, so only when it is used

        self.scheduler = DDPMScheduler(
            num_train_timesteps,
            beta_schedule=beta_schedule,
            prediction_type=prediction_type,
            timestep_spacing="trailing",  # a few steps must still start from pure noise
        )
        self.num_train_timesteps, self.prediction_type = num_train_timesteps, prediction_type
        self.clip_sample, self.clip_sample_range = clip_sample, clip_sample_range
        self.sampler, self.inference_steps, self.noise_scale = sampler, inference_steps, noise_scale

    def check_limit(self, limit: float) -> None:
        require(
            not self.clip_sample or self.clip_sample_range is None or limit <= self.clip_sample_range + 1e-3,
            f"process.clip_sample_range={self.clip_sample_range} would cut off demonstrated actions, which reach "
            f"{limit:.2f} once normalised. Set it to null, which follows the data, or use policy.normalize=min_max.",
        )

    def corrupt(self, actions: Tensor, noise: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        timestep = torch.randint(self.num_train_timesteps, (len(actions),), generator=generator).to(actions.device)
        noisy = self.scheduler.add_noise(actions, noise, timestep)
        if self.prediction_type == "v_prediction":
            return noisy, timestep, self.scheduler.get_velocity(actions, noise, timestep)
        return noisy, timestep, noise if self.prediction_type == "epsilon" else actions

    def sample(
        self,
        denoiser: Denoiser,
        cond: Tensor,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        limit: Tensor,
    ) -> Tensor:
        # The update is written out because diffusers' DDIM step assumes evenly spaced timesteps, and so
        # lands on the wrong noise level unless the step count divides the number of levels.
        self.scheduler.set_timesteps(self.inference_steps)
        timesteps = self.scheduler.timesteps[: self.inference_steps]
        alphas = self.scheduler.alphas_cumprod[timesteps].tolist()
        bound = limit if self.clip_sample_range is None else torch.full_like(limit, self.clip_sample_range)
        x = noise
        for timestep, alpha, next_alpha in zip(timesteps.to(x.device), alphas, [*alphas[1:], 1.0], strict=True):
            clean, epsilon = self._split(denoiser(x, timestep, cond), x, alpha)
            if self.clip_sample:
                clean = clean.clamp(-bound, bound)
            if self.sampler == "ddim":
                x = next_alpha**0.5 * clean + (1 - next_alpha) ** 0.5 * epsilon
            else:
                beta = 1 - alpha / next_alpha
                x = (next_alpha**0.5 * beta * clean + (1 - beta) ** 0.5 * (1 - next_alpha) * x) / (1 - alpha)
                x = x + (beta * (1 - next_alpha) / (1 - alpha)) ** 0.5 * fresh_noise()
        return x

    def _split(self, prediction: Tensor, noisy: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
        """The clean actions and the noise that a prediction implies."""
        signal, spread = alpha**0.5, (1 - alpha) ** 0.5
        if self.prediction_type == "epsilon":
            return (noisy - spread * prediction) / signal, prediction
        if self.prediction_type == "sample":
            return prediction, (noisy - signal * prediction) / spread
        return signal * noisy - spread * prediction, signal * prediction + spread * noisy
