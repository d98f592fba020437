"""Sampling as one step that repeats, with whatever differs between steps in a row of a table."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from diffpolicy.processes import Process
from diffpolicy.processes.diffusion import Diffusion
from diffpolicy.processes.flow import FlowMatching


class Steps(NamedTuple):
    table: Tensor
    """(steps, 1 + K): each step's timestep, then its K weights."""
    advance: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """The sample, the denoiser's prediction, K weights and the normalised actions' limit -> the next sample."""


def steps_of(process: Process) -> Steps | None:
    """None for a process from elsewhere, whose own `sample` must then be traced from end to end."""
    if type(process) is FlowMatching:
        return _flow_steps(process)
    return _diffusion_steps(process) if type(process) is Diffusion else None


def _flow_steps(flow: FlowMatching) -> Steps:
    timesteps: list[Tensor] = []

    def note(x: Tensor, timestep: Tensor, cond: Tensor) -> Tensor:
        timesteps.append(timestep)
        return x

    zero = torch.zeros(1, 1, 1)
    flow.sample(note, zero, zero, lambda: zero, zero)
    table = torch.tensor([(float(timestep), 1 / len(timesteps)) for timestep in timesteps])
    return Steps(table, lambda x, velocity, weights, limit: x - weights[0] * velocity)


def _diffusion_steps(diffusion: Diffusion) -> Steps:
    """Without fresh noise: DDIM, or DDPM at a noise scale of 0."""
    timesteps, updates = diffusion._schedule()
    rows = [(u.clean_from_x, u.clean_from_prediction, u.clean, u.x, u.prediction) for u in updates]

    def advance(x: Tensor, prediction: Tensor, weights: Tensor, limit: Tensor) -> Tensor:
        clean = weights[0] * x + weights[1] * prediction
        if diffusion.clip_sample:
            high = limit if diffusion.clip_sample_range is None else torch.full_like(limit, diffusion.clip_sample_range)
            clean = clean.clamp(-high, high)
        return weights[2] * clean + weights[3] * x + weights[4] * prediction

    return Steps(torch.cat([timesteps[:, None].float(), torch.tensor(rows)], dim=1), advance)
