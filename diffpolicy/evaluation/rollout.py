"""The one rollout loop. An episode's result depends on its seed alone, up to float rounding."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from diffpolicy.data.windows import Observations
from diffpolicy.envs import Environment, Outcome
from diffpolicy.envs.pool import EnvPool, Transitions
from diffpolicy.policy import Policy, action_space
from diffpolicy.policy.chunking import max_action_steps, plan_chunks
from diffpolicy.policy.history import History
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import as_user_errors, require
from diffpolicy.utils.random import new_generator
from diffpolicy_client.action_space import ActionSpace
from diffpolicy_client.schedule import Join, Schedule

ENVS_WORTH_A_PROCESS = 16


@dataclass
class Episode:
    seed: int
    score: float = 0.0
    success: bool = False
    actions: list[np.ndarray] = field(default_factory=list, repr=False, compare=False)
    chunk_starts: list[int] = field(default_factory=list, repr=False, compare=False)
    """The step at which each chunk took over."""
    outcomes: list[Outcome] = field(default_factory=list, repr=False, compare=False)
    observations: list[Observations] = field(default_factory=list, repr=False, compare=False)
    """Those before each action. Both are empty unless the rollout `keeps_steps`."""


class _Rollout:
    """An episode in progress."""

    def __init__(self, episode: Episode, spec: PolicySpec, schedule: Schedule, keeps_steps: bool) -> None:
        self.episode, self.generator, self.history = episode, new_generator(episode.seed), History(spec)
        self.schedule, self._modalities, self._keeps_steps = schedule, spec.modalities, keeps_steps

    def actions_until_next_request(self, chunk: np.ndarray) -> np.ndarray:
        """`chunk` has just been asked for, and is held back for as long as the latency says."""
        actions = []
        while not self.schedule.should_ask:
            if self.schedule.must_receive:
                self.schedule.receive(chunk)
            else:
                actions.append(self.schedule.pop())
        return np.stack(actions)

    def observe(self, observation: Mapping[str, np.ndarray]) -> None:
        tensors = {
            key: torch.from_numpy(self._modalities[key].convert(values, ()) if values.dtype.kind == "U" else values)
            for key, values in observation.items()
        }
        self.history.push(tensors)
        if self._keeps_steps:
            self.episode.observations.append(tensors)

    def record(self, actions: np.ndarray, transitions: Transitions) -> None:
        episode = self.episode
        episode.actions.extend(actions[: len(transitions.outcomes)])
        self.history.push_commands(actions)
        episode.chunk_starts = [start for start in self.schedule.chunk_starts if start < len(episode.actions)]
        episode.outcomes += transitions.outcomes * self._keeps_steps
        for outcome in transitions.outcomes:
            episode.score = max(episode.score, outcome.score)
            episode.success |= outcome.success
        for observation in transitions.observations:
            self.observe(observation)


def roll_out(
    policy: Policy,
    env: Mapping[str, Any],
    seeds: Sequence[int],
    n_envs: int,
    processes: int | None = None,
    latency: int = 0,
    join: Join | None = None,
    on_finished: Callable[[Episode], None] | None = None,
    keeps_steps: bool = False,
) -> list[Episode]:
    """One episode per seed in the simulator that `env` names, `n_envs` at a time.

    Each acts as `policy.agent(seed)` would, or given a `latency` in steps or a `join`, as `RealTimeAgent` would.
    By default there is a process for each of torch's threads.
    """
    check_latency(policy, latency, join)
    episodes = [Episode(seed) for seed in seeds]
    waiting, free = deque(episodes), list(range(min(n_envs, len(episodes))))
    processes = processes or max(1, min(torch.get_num_threads(), len(free) // ENVS_WORTH_A_PROCESS))
    running: dict[int, _Rollout] = {}
    obs_steps = dict.fromkeys(policy.spec.obs_steps, policy.horizon) if keeps_steps else policy.spec.obs_steps
    pool = EnvPool(env, obs_steps, processes)
    with closing(pool), progress("Rolling out", len(episodes)) as advance:
        while running or waiting:
            starting = {free.pop(): waiting.popleft() for _ in range(min(len(free), len(waiting)))}
            for slot, observation in pool.reset({slot: episode.seed for slot, episode in starting.items()}).items():
                running[slot] = _Rollout(starting[slot], policy.spec, _schedule(policy, latency, join), keeps_steps)
                running[slot].observe(observation)
            actions = dict(zip(running, _plan(policy, list(running.values())), strict=True))
            for slot, transitions in pool.step(actions).items():
                running[slot].record(actions[slot], transitions)
                if transitions.outcomes[-1].done:
                    if on_finished:
                        on_finished(running[slot].episode)
                    del running[slot]
                    free.append(slot)
                    advance()
    return episodes


def _plan(policy: Policy, rollouts: Sequence[_Rollout]) -> list[np.ndarray]:
    windows = [rollout.history.window() for rollout in rollouts]
    obs = {key: torch.cat([window[key] for window in windows]) for key in windows[0]}
    requests = [rollout.schedule.ask() for rollout in rollouts]
    chunks = plan_chunks(policy, obs, [rollout.generator for rollout in rollouts], requests)
    require(np.isfinite(chunks).all(), "The policy gave a non-finite action. Use an earlier checkpoint.")
    return [rollout.actions_until_next_request(chunk) for rollout, chunk in zip(rollouts, chunks, strict=True)]


def _schedule(policy: Policy, latency: int, join: Join | None) -> Schedule:
    join, space = join or ("rtc" if latency else "plain"), ActionSpace(**action_space.describe(policy.spec))
    return Schedule(policy.n_action_steps, max_action_steps(policy), latency, join, space)


def check_latency(policy: Policy, latency: int, join: Join | None) -> None:
    with as_user_errors():
        _schedule(policy, latency, join)


def check_compatible(spec: PolicySpec, env: Environment) -> None:
    name = getattr(env, "id", type(env).__name__)
    for key, shape in spec.obs_shapes.items():
        require(
            env.obs_shapes.get(key) == shape,
            f"The policy observes '{key}' of shape {shape}, but {name} offers {env.obs_shapes}. "
            "For data that is not from this simulator, use task=custom.",
        )
    require(
        spec.action_dim == env.action_dim,
        f"The policy's actions have {spec.action_dim} columns, but {name} takes {env.action_dim}. "
        "For data that is not from this simulator, use task=custom.",
    )
