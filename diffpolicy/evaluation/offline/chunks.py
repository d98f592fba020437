"""Chunks for recorded observations, from a policy and from trivial baselines, and their errors.

Axes: W windows, E episodes, P phases, S steps from the newest observation to the end of the horizon, A action.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.windows import Observations, Windows
from diffpolicy.policy import Policy
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require
from diffpolicy.utils.random import new_generator
from diffpolicy_client.robot import Robot

MAX_WINDOWS, WINDOWS_AT_ONCE = 1024, 32
PHASES = ("first quarter", "second quarter", "third quarter", "last quarter")  # of each episode's length


class Errors(NamedTuple):
    """Absolute errors in the robot's units, summed over windows."""

    sums_EPSA: np.ndarray
    counts_EPS: np.ndarray

    def by_episode(self, steps: int | None, phase: int | None = None, weights: np.ndarray | None = None) -> np.ndarray:
        """(E,): means over the first `steps`, and over the columns by their `weights`. NaN where there is no window."""
        part = np.s_[:, slice(None) if phase is None else slice(phase, phase + 1), :steps]
        sums, counts = self.sums_EPSA[part].sum((1, 2)), self.counts_EPS[part].sum((1, 2))
        return np.average(sums, axis=1, weights=weights) / np.where(counts, counts, np.nan)

    def by_column(self, steps: int) -> np.ndarray:
        return self.sums_EPSA[:, :, :steps].sum((0, 1, 2)) / self.counts_EPS[..., :steps].sum()

    def by_step_and_column(self) -> np.ndarray:
        counts = self.counts_EPS.sum((0, 1))  # episodes may be shorter than the horizon
        return self.sums_EPSA.sum((0, 1))[counts > 0] / counts[counts > 0, None]


class Recorded:
    """What the demonstrator did in some windows; by default, an even sample of all."""

    def __init__(self, policy: Policy, dataset: Dataset, windows: Windows, indices: Tensor | None = None) -> None:
        if indices is None:
            count = min(len(windows), MAX_WINDOWS)
            indices = torch.arange(count) * len(windows) // count
        self.policy, self.dataset, self.windows, self.indices = policy, dataset, windows, indices
        self.frames, self.mask = windows.frame_numbers(indices, torch.arange(policy.spec.policy.max_action_steps))
        self.actions = windows.actions[self.frames]
        self.previous = windows.actions[windows.frame_numbers(indices, torch.tensor([-1]))[0]]
        """(W,1,A): the last command. An episode's first stands in for the one before it."""
        lengths = torch.tensor([dataset.source.episode_lengths[episode] for episode in windows.episodes])
        owners = torch.searchsorted(lengths.cumsum(0), self.frames[:, 0].contiguous(), right=True)
        self.elapsed = (self.frames[:, 0] - (lengths.cumsum(0) - lengths)[owners]) / lengths[owners]
        """The share of each window's episode that has passed."""
        self.positions, self.owners = owners.unique(return_inverse=True)
        """(E,): the episodes that were sampled, as positions in `windows.episodes`. (W,): each window's, among them."""
        self.episodes = [windows.episodes[position] for position in self.positions.tolist()]
        self._periods = torch.tensor([each.wrap.period if each.wrap else 0 for each in dataset.profile.robot.columns])

    def errors(self, chunks: Tensor) -> Errors:
        """Angles are taken the short way round."""
        differences = chunks - self.actions
        turns = (differences / self._periods.where(self._periods > 0, 1.0)).round()
        cells, shape = self.owners * len(PHASES) + (self.elapsed * len(PHASES)).long(), (-1, len(PHASES))

        def summed(values: Tensor) -> np.ndarray:
            sums = torch.zeros(len(self.episodes) * len(PHASES), *values.shape[1:], dtype=torch.float64)
            return sums.index_add(0, cells, values.double()).unflatten(0, shape).numpy()

        return Errors(summed((differences - self._periods * turns).abs() * self.mask[..., None]), summed(self.mask))


def sample_chunks(policy: Policy, obs: Observations, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """(W,S,A) from observations as a dataset's batches hold them: the policy's chunks, and the average plan.

    That is what a network that has learnt nothing gives. With relative targets, it can already beat holding still.
    """
    draw = partial(policy.draw_noise, [new_generator(seed) for seed in seeds.tolist()])
    with torch.inference_mode():
        encoded, steps = policy.encode_obs(obs), policy.spec.policy.max_action_steps
        sample = policy.sample(encoded, draw(), draw)
        chunks, average = (policy.decode(each, encoded, steps).cpu() for each in (sample, torch.zeros_like(sample)))
    require(chunks.isfinite().all(), "The policy gave a non-finite action. Use an earlier checkpoint.")
    return chunks, average


def predicted(recorded: Recorded, replaced: Callable[[Tensor], Observations] | None = None) -> tuple[Tensor, Tensor]:
    """`sample_chunks` with the same noise every time, joined to the recorded commands.

    `replaced` gives other observations than the recorded ones for some rows of W.
    """
    about, parts = recorded.policy.spec.metadata, []
    with progress("Sampling actions", len(recorded.indices)) as advance:
        for rows in torch.arange(len(recorded.indices)).split(WINDOWS_AT_ONCE):
            obs = replaced(rows) if replaced else recorded.windows.batch(recorded.indices[rows]).obs
            parts.append(sample_chunks(recorded.policy, obs, recorded.indices[rows]))
            advance(len(rows))
    robot, (chunks, average) = Robot(about["robot"]), map(torch.cat, zip(*parts, strict=True))

    def joined(plans: Tensor) -> Tensor:
        pairs = zip(plans.numpy(), recorded.previous[:, 0].numpy(), strict=True)
        return torch.tensor(np.array([robot.join(plan, last, about["join_steps"]) for plan, last in pairs], np.float32))

    return joined(chunks), joined(average)
