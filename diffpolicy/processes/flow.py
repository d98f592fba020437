"""Flow matching: learn the velocity along straight lines between actions (time 0) and noise (time 1)."""

from collections.abc import Callable

import torch
from torch import Tensor

from diffpolicy.processes.process import Denoiser, NoiseScale, Process, StepCount, stepper
from diffpolicy.registry import PROCESSES
from diffpolicy.utils.transfers import upload

TIME_SCALE = 100  # step embeddings resolve whole numbers, not fractions of 1


@PROCESSES.register("flow")
class FlowMatching(Process):
    def __init__(self, inference_steps: StepCount = 5, noise_scale: NoiseScale = 0.5) -> None:
        self.inference_steps, self.noise_scale = inference_steps, noise_scale

    def corrupt(self, actions: Tensor, noise: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        time = 1 - upload(torch.rand(actions.shape[0], generator=generator), actions)
        return actions.lerp(noise, time[:, None, None]), time * TIME_SCALE, noise - actions

    def sample(
        self,
        denoiser: Denoiser,
        cond: Tensor,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        limit: Tensor,
    ) -> Tensor:
        velocity, x = stepper(denoiser, noise, self.timesteps(), cond), noise
        for index in range(self.inference_steps):
            x = self.advance(x, velocity(x, index))
        return x

    def timesteps(self) -> list[float]:
        return [TIME_SCALE * (1 - step / self.inference_steps) for step in range(self.inference_steps)]

    def advance(self, x: Tensor, velocity: Tensor) -> Tensor:
        return x.sub(velocity, alpha=1 / self.inference_steps)

    def ideal_prediction(self, clean: Tensor, x: Tensor, timestep: float) -> Tensor:
        return (x - clean) * (TIME_SCALE / timestep)
