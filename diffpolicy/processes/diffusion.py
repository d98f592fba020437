"""Denoising diffusion under diffusers' DDPMScheduler."""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from diffpolicy.processes.process import Denoiser, NoiseScale, Process, StepCount, stepper
from diffpolicy.processes.schedules import schedule_for
from diffpolicy.registry import PROCESSES
from diffpolicy.utils.errors import require
from diffpolicy.utils.transfers import upload

Beta = Annotated[float, Field(gt=0, lt=1)]


class Update(NamedTuple):
    """One sampling step, as weights on the sample x, the prediction, the clean estimate and fresh noise."""

    clean_from_x: float
    clean_from_prediction: float
    clean: float
    x: float
    prediction: float
    noise: float


@PROCESSES.register("diffusion")
class Diffusion(Process):
    """The settings have the names of DDPMScheduler's."""

    def __init__(
        self,
        num_train_timesteps: StepCount = 100,
        beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear"] = "squaredcos_cap_v2",
        prediction_type: Literal["epsilon", "v_prediction", "sample"] = "v_prediction",
        clip_sample: bool = True,
        clip_sample_range: Annotated[float, Field(gt=0, le=1e6)] | None = None,  # null: the data's own range
        sampler: Literal["ddim", "ddpm"] = "ddim",  # ddpm adds noise at every step
        inference_steps: StepCount = 5,
        noise_scale: NoiseScale = 0.1,  # 1 samples the distribution; 0 gives a repeatable central action
        beta_start: Beta = 0.0001,
        beta_end: Beta = 0.02,
        timestep_spacing: Literal["leading", "trailing"] | None = None,
        keep_modes: bool = True,  # apply noise_scale only after the coarse plan is chosen, to keep rarer modes
    ) -> None:
        require(inference_steps <= num_train_timesteps, f"process.inference_steps is at most {num_train_timesteps}.")
        self._settings = {
            "num_train_timesteps": num_train_timesteps,
            "beta_start": beta_start,
            "beta_end": beta_end,
            "beta_schedule": beta_schedule,
            "prediction_type": prediction_type,
            # A few steps should still start from pure noise. But there a predicted epsilon says next to
            # nothing about the actions, and its error is magnified a thousandfold.
            "timestep_spacing": timestep_spacing or ("leading" if prediction_type == "epsilon" else "trailing"),
        }
        self.num_train_timesteps, self.prediction_type = num_train_timesteps, prediction_type
        self.clip_sample, self.clip_sample_range = clip_sample, clip_sample_range
        self.sampler, self.inference_steps, self.noise_scale = sampler, inference_steps, noise_scale
        self.keep_modes = keep_modes
        self._alpha_bars = schedule_for(self._settings, inference_steps).alphas_cumprod
        alpha_bars = torch.tensor(self._alpha_bars, dtype=torch.float32, device="cpu")
        self._sqrt_alpha_bar_and_sigma = torch.stack([alpha_bars, 1 - alpha_bars]).sqrt()[..., None, None]
        self._schedules: dict[tuple[str, int, float], tuple[list[int], list[Update]]] = {}
        self.schedule()  # now, since a tracer cannot read files

    @property
    def start_scale(self) -> float:
        return 1.0 if self.keep_modes and 0 < self.noise_scale < 1 else self.noise_scale

    def check_limit(self, limit: float) -> None:
        require(
            not self.clip_sample or self.clip_sample_range is None or limit <= self.clip_sample_range + 1e-3,
            f"process.clip_sample_range={self.clip_sample_range} would cut off demonstrated actions, which reach "
            f"{limit:.2f} once normalised. Set it to null, which follows the data, or use policy.normalize=min_max.",
        )

    def corrupt(self, actions: Tensor, noise: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        timestep = torch.randint(self.num_train_timesteps, actions.shape[:1], generator=generator)
        sqrt_alpha_bar, sigma = upload(self._sqrt_alpha_bar_and_sigma[:, timestep], actions)
        timestep = upload(timestep, actions.device)
        noisy = sqrt_alpha_bar * actions + sigma * noise
        if self.prediction_type == "v_prediction":
            return noisy, timestep, sqrt_alpha_bar * noise - sigma * actions
        return noisy, timestep, noise if self.prediction_type == "epsilon" else actions

    def sample(
        self,
        denoiser: Denoiser,
        cond: Tensor,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        limit: Tensor,
    ) -> Tensor:
        timesteps, updates = self.schedule()
        predict, bounds, x = stepper(denoiser, noise, timesteps, cond), self.bounds(limit), noise
        for index, update in enumerate(updates):
            x = self.advance(x, predict(x, index), update, bounds)
            x = x.add(fresh_noise(), alpha=update.noise) if update.noise else x
        return x

    def advance(self, x: Tensor, prediction: Tensor, update: Update, bounds: tuple[Tensor, Tensor]) -> Tensor:
        """One step of sampling, less its fresh noise."""
        clean = _plus(x * update.clean_from_x, update.clean_from_prediction, prediction)
        clean = clean.clamp(*bounds) if self.clip_sample else clean
        return _plus(_plus(clean * update.clean, update.x, x), update.prediction, prediction)

    def bounds(self, limit: Tensor) -> tuple[Tensor, Tensor]:
        high = limit if self.clip_sample_range is None else torch.full_like(limit, self.clip_sample_range)
        return -high, high

    def ideal_prediction(self, clean: Tensor, x: Tensor, timestep: float) -> Tensor:
        update = self._update(self._alpha_bars[int(timestep)], 1.0)
        return clean.sub(x, alpha=update.clean_from_x) / update.clean_from_prediction

    def schedule(self) -> tuple[list[int], list[Update]]:
        """The scheduler's timesteps and what to do at each, worked out once.

        Calling diffusers' `step` would cost more than a small UNet does. Its DDIM also assumes evenly spaced
        timesteps, and so misses the next noise level unless the step count divides the number of levels.
        """
        key = self.sampler, self.inference_steps, self.noise_scale
        if key not in self._schedules:
            timesteps = schedule_for(self._settings, self.inference_steps).timesteps
            updates = [self._update(*pair) for pair in pairwise([*(self._alpha_bars[t] for t in timesteps), 1.0])]
            if self.start_scale != self.noise_scale:
                updates = self._cooled(updates, [*(self._alpha_bars[t] for t in timesteps[1:]), 1.0])
            self._schedules[key] = timesteps, updates
        return self._schedules[key]

    def _cooled(self, updates: list[Update], next_alpha_bars: list[float]) -> list[Update]:
        """Scales the noise from the step after which the signal outweighs it.

        Scaled from the start, it would always lead to the commonest way. Left whole, it makes the actions rough.
        """
        first, scale = next(n for n, each in enumerate(next_alpha_bars) if each > 0.5), self.noise_scale
        later = [each._replace(noise=scale * each.noise) for each in updates[first:]]
        if self.sampler == "ddim":  # its later steps only carry this step's noise on
            later[0] = later[0]._replace(x=scale * later[0].x, prediction=scale * later[0].prediction)
        return updates[:first] + later

    def _update(self, alpha_bar: float, next_alpha_bar: float) -> Update:
        sqrt_alpha_bar, sigma = alpha_bar**0.5, (1 - alpha_bar) ** 0.5
        clean, epsilon = {  # each as weights on x and the prediction
            "epsilon": ((1 / sqrt_alpha_bar, -sigma / sqrt_alpha_bar), (0.0, 1.0)),
            "sample": ((0.0, 1.0), (1 / sigma, -sqrt_alpha_bar / sigma)),
            "v_prediction": ((sqrt_alpha_bar, -sigma), (sigma, sqrt_alpha_bar)),
        }[self.prediction_type]
        if self.sampler == "ddim":
            next_sigma = (1 - next_alpha_bar) ** 0.5
            return Update(*clean, next_alpha_bar**0.5, next_sigma * epsilon[0], next_sigma * epsilon[1], 0.0)
        beta, variance_ratio = 1 - alpha_bar / next_alpha_bar, (1 - next_alpha_bar) / (1 - alpha_bar)
        posterior_mean = next_alpha_bar**0.5 * beta / (1 - alpha_bar), (1 - beta) ** 0.5 * variance_ratio
        return Update(*clean, *posterior_mean, 0.0, (beta * variance_ratio) ** 0.5)


def _plus(total: Tensor, weight: float | Tensor, term: Tensor) -> Tensor:
    """In one operation if it can be. An exported graph reads its weights from a tensor."""
    return total + weight * term if isinstance(weight, Tensor) else total.add(term, alpha=weight)
