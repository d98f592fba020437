"""Chunks for recorded observations, from a policy and from trivial baselines, and their errors.

Axes: W windows, S steps from the newest observation to the end of the horizon, A action.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.profile import read_trajectory
from diffpolicy.data.windows import Observations, Windows
from diffpolicy.policy import Policy
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require
from diffpolicy.utils.random import new_generator
from diffpolicy_client.robot import Robot

MAX_WINDOWS, WINDOWS_AT_ONCE = 1024, 32
NEIGHBOURS, MAX_CANDIDATES = 5, 20_000


class Errors(NamedTuple):
    """Mean absolute errors in the robot's units. `total` and `by_column` are over the steps that are executed."""

    total: float
    by_column: list[float]
    by_step: list[float]
    by_step_and_column: list[list[float]]


class Recorded:
    """What the demonstrator did in some windows; by default, an even sample of all."""

    def __init__(self, policy: Policy, dataset: Dataset, windows: Windows, indices: Tensor | None = None) -> None:
        if indices is None:  # shuffled, so that a batch mixes episodes and stages of the task
            count = min(len(windows), MAX_WINDOWS)
            indices = torch.randperm(count, generator=new_generator(0)) * len(windows) // count
        self.policy, self.dataset, self.windows, self.indices = policy, dataset, windows, indices
        self.frames, self.mask = windows.frame_numbers(indices, torch.arange(policy.spec.policy.max_action_steps))
        self.actions = windows.actions[self.frames]
        lengths = torch.tensor([dataset.source.episode_lengths[episode] for episode in windows.episodes])
        self.episodes = torch.searchsorted(lengths.cumsum(0), self.frames[:, 0].contiguous(), right=True)
        """Each window's, as a position in `windows.episodes`."""
        self.previous = windows.actions[windows.frame_numbers(indices, torch.tensor([-2, -1]))[0]]
        """(W,2,A): the last two commands. An episode's first stands in for those before it."""
        self._periods = torch.tensor([each.wrap.period if each.wrap else 0 for each in dataset.profile.robot.columns])

    def distance(self, differences: Tensor) -> Tensor:
        """(...,A): absolute values, with angles taken the short way round."""
        turns = (differences / self._periods.where(self._periods > 0, 1.0)).round()
        return (differences - self._periods * turns).abs().double()

    def error(self, chunks: Tensor, steps: int | None = None, rows: Tensor | slice = slice(None)) -> float:
        """Over the first `steps`, by default all."""
        return float(self.distance(chunks - self.actions)[rows, :steps][self.mask[rows, :steps]].mean())

    def errors(self, chunks: Tensor) -> Errors:
        sums_SA = (self.distance(chunks - self.actions) * self.mask[..., None]).sum(0).numpy()
        counts_S, executed = self.mask.sum(0).numpy(), self.policy.n_action_steps
        by_column = sums_SA[:executed].sum(0) / counts_S[:executed].sum()
        table = sums_SA[counts_S > 0] / counts_S[counts_S > 0, None]  # episodes may be shorter than the horizon
        return Errors(float(np.mean(by_column)), by_column.tolist(), table.mean(1).tolist(), table.tolist())


def sample_chunks(policy: Policy, obs: Observations, seeds: Tensor) -> Tensor:
    """(W,S,A), from observations as a dataset's batches hold them."""
    draw = partial(policy.draw_noise, [new_generator(seed) for seed in seeds.tolist()])
    with torch.inference_mode():
        encoded = policy.encode_obs(obs)
        chunks = policy.decode(policy.sample(encoded, draw(), draw), encoded, policy.spec.policy.max_action_steps).cpu()
    require(chunks.isfinite().all(), "The policy gave a non-finite action. Use an earlier checkpoint.")
    return chunks


def predicted(recorded: Recorded, shuffled: str | None = None) -> Tensor:
    """Chunks with the same noise every time, joined to the recorded commands. `shuffled` comes from another window."""
    windows, parts = recorded.windows, []
    with progress("Sampling actions", len(recorded.indices)) as advance:
        for indices in recorded.indices.split(WINDOWS_AT_ONCE):
            obs = windows.batch(indices).obs
            if shuffled:
                obs[shuffled] = obs[shuffled].roll(1, dims=0)
            parts.append(sample_chunks(recorded.policy, obs, indices))
            advance(len(indices))
    return _joined(recorded, torch.cat(parts))


def _joined(recorded: Recorded, chunks: Tensor) -> Tensor:
    about = recorded.policy.spec.metadata
    robot, pairs = Robot(about["robot"]), zip(chunks.numpy(), recorded.previous[:, 1].numpy(), strict=True)
    return torch.tensor(np.array([robot.join(chunk, last, about["join_steps"]) for chunk, last in pairs], np.float32))


def holding_still(recorded: Recorded) -> Tensor:
    return recorded.previous[:, 1:].expand_as(recorded.actions)


@torch.inference_mode()
def average_plan(recorded: Recorded) -> Tensor:
    """What a network that has learnt nothing gives. With relative targets, that can already beat holding still."""
    policy, parts = recorded.policy, []
    for indices in recorded.indices.split(WINDOWS_AT_ONCE):
        blank = torch.zeros(len(indices), policy.horizon, policy.sample_dim, device=policy.device)
        encoded = policy.encode_obs(recorded.windows.batch(indices).obs)
        parts.append(policy.decode(blank, encoded, policy.spec.policy.max_action_steps).cpu())
    return _joined(recorded, torch.cat(parts))


def coasting(recorded: Recorded) -> Tensor:
    steps = torch.arange(1, recorded.actions.shape[1] + 1)[:, None]
    return holding_still(recorded) + steps * recorded.previous.diff(dim=1)


def nearest_neighbours(recorded: Recorded) -> Tensor | None:
    """The median of what followed the nearest states of other training episodes. None without such states."""
    dataset, profile = recorded.dataset, recorded.dataset.profile
    scored = torch.tensor(recorded.windows.episodes)
    if not profile.state_spreads.any() or any({episode} >= set(profile.episodes) for episode in scored.tolist()):
        return None
    scale = np.where(profile.state_spreads > 0, profile.state_spreads, np.inf)

    def read(episodes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        parts = [read_trajectory(dataset.source, profile.keys(), dataset.action_keys, each) for each in episodes]
        states, actions = map(np.concatenate, zip(*parts, strict=True))
        return torch.tensor(states / scale), torch.tensor(actions), torch.tensor([len(each.states) for each in parts])

    (states, actions, lengths), queries = read(profile.episodes), read(scored.tolist())[0][recorded.frames[:, 0]]
    candidates = torch.arange(0, len(states), 1 + len(states) // MAX_CANDIDATES)
    owners = torch.searchsorted(lengths.cumsum(0), candidates, right=True)
    distances = torch.cdist(queries, states[candidates])
    distances[scored[recorded.episodes, None] == torch.tensor(profile.episodes)[owners]] = torch.inf
    nearest = distances.topk(min(NEIGHBOURS, int(distances.isfinite().sum(1).min())), largest=False).indices
    frames = candidates[nearest, None] + torch.arange(recorded.actions.shape[1])
    return actions[frames.minimum(lengths.cumsum(0)[owners[nearest], None] - 1)].median(1).values.float()
