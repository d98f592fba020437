"""Sampling as one step that repeats, with whatever differs between steps in a row of a table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffpolicy.processes import Process
from diffpolicy.processes.diffusion import Diffusion, Update
from diffpolicy.processes.flow import FlowMatching


class Steps(NamedTuple):
    table: Tensor
    """(steps, 1 + K): each step's timestep, then its K weights."""
    advance: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """The sample, the denoiser's prediction, K weights and the normalised actions' limit -> the next sample."""


def steps_of(process: Process) -> Steps | None:
    """Without fresh noise. None for a process from elsewhere, whose `sample` must be traced from end to end."""
    if type(process) is FlowMatching:
        table = torch.tensor(process.timesteps())[:, None]
        return Steps(table, lambda x, velocity, weights, limit: process.advance(x, velocity))
    if type(process) is Diffusion:
        timesteps, updates = process.schedule()

        def advance(x: Tensor, prediction: Tensor, weights: Any, limit: Tensor) -> Tensor:
            return process.advance(x, prediction, Update(*weights), process.bounds(limit))

        return Steps(torch.tensor([(time, *update) for time, update in zip(timesteps, updates, strict=True)]), advance)
    return None
