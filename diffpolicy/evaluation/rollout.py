"""The one rollout loop. An episode's result depends on its seed alone, up to float rounding."""

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from diffpolicy.envs import Environment
from diffpolicy.envs.pool import EnvPool, Order, Stretch
from diffpolicy.policy import Policy
from diffpolicy.policy.chunking import max_action_steps, plan_chunks
from diffpolicy.policy.history import History
from diffpolicy.policy.inputs import new_generator
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import as_user_errors, require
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


class _Run:
    """An episode in progress."""

    def __init__(self, episode: Episode, n_obs_steps: int, schedule: Schedule) -> None:
        self.episode, self.generator, self.history = episode, new_generator(episode.seed), History(n_obs_steps)
        self.schedule = schedule

    def actions_until_next_request(self, chunk: np.ndarray) -> np.ndarray:
        """`chunk` has just been asked for, and is held back for as long as the latency says."""
        actions = []
        while not self.schedule.should_ask:
            if self.schedule.must_receive:
                self.schedule.receive(chunk)
            else:
                actions.append(self.schedule.pop())
        return np.stack(actions)

    def note(self, order: Order, stretch: Stretch) -> None:
        if isinstance(order, np.ndarray):
            self.episode.actions.extend(order[: len(stretch.outcomes)])
            self.episode.chunk_starts = [s for s in self.schedule.chunk_starts if s < len(self.episode.actions)]
        for outcome in stretch.outcomes:
            self.episode.score = max(self.episode.score, outcome.score)
            self.episode.success |= outcome.success
        for moment in stretch.observations:
            self.history.push({key: torch.from_numpy(values) for key, values in moment.items()})


def roll_out(
    policy: Policy,
    env: Mapping[str, Any],
    seeds: Sequence[int],
    n_envs: int,
    processes: int | None = None,
    latency: int = 0,
    join: Join | None = None,
) -> list[Episode]:
    """One episode per seed in the simulator that `env` names, `n_envs` at a time.

    Each acts as `policy.agent(seed)` would, or given a `latency` in steps or a `join`, as `RealTimeAgent` would.
    By default there is a process for each of torch's threads.
    """
    check_latency(policy, latency, join)
    episodes = [Episode(seed) for seed in seeds]
    waiting, free = deque(episodes), list(range(min(n_envs, len(episodes))))
    processes = processes or max(1, min(torch.get_num_threads(), len(free) // ENVS_WORTH_A_PROCESS))
    running: dict[int, _Run] = {}
    pool = EnvPool(env, policy.spec.obs_steps, processes)
    with closing(pool), progress("Rolling out", len(episodes)) as advance:
        while running or waiting:
            orders: dict[int, Order] = dict(zip(running, _plan(policy, list(running.values())), strict=True))
            while free and waiting:
                slot = free.pop()
                running[slot] = _Run(waiting.popleft(), policy.n_obs_steps, _schedule(policy, latency, join))
                orders[slot] = running[slot].episode.seed
            for slot, stretch in pool.carry_out(orders).items():
                running[slot].note(orders[slot], stretch)
                if stretch.outcomes and stretch.outcomes[-1].done:
                    del running[slot]
                    free.append(slot)
                    advance()
    return episodes


def _plan(policy: Policy, runs: Sequence[_Run]) -> list[np.ndarray]:
    if not runs:
        return []
    windows = [run.history.window() for run in runs]
    obs = {key: torch.cat([window[key] for window in windows]) for key in windows[0]}
    chunks = plan_chunks(policy, obs, [run.generator for run in runs], [run.schedule.ask() for run in runs])
    require(np.isfinite(chunks).all(), "The policy gave a non-finite action. Use an earlier checkpoint.")
    return [run.actions_until_next_request(chunk) for run, chunk in zip(runs, chunks, strict=True)]


def _schedule(policy: Policy, latency: int, join: Join | None) -> Schedule:
    return Schedule(policy.n_action_steps, max_action_steps(policy), latency, join or ("rtc" if latency else "plain"))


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
