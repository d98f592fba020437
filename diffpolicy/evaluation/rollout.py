"""The one rollout loop. An episode's result depends on its seed alone, up to float rounding."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from diffpolicy.envs import Outcome
from diffpolicy.envs.pool import EnvPool, Transitions
from diffpolicy.policy import Policy
from diffpolicy.policy.chunking import stacked
from diffpolicy.policy.collecting import AS_IT_IS, Collector, Nudge
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import as_user_errors, require
from diffpolicy.utils.random import new_generator
from diffpolicy_client.controller import Controller, Join

ENVS_WORTH_A_PROCESS = 16


@dataclass
class Episode:
    seed: int
    score: float = 0.0
    success: bool = False
    task: str = ""
    """The instruction that the policy was given first, if it takes one."""
    actions: list[np.ndarray] = field(default_factory=list, repr=False, compare=False)
    chunk_starts: list[int] = field(default_factory=list, repr=False, compare=False)
    """The step at which each chunk took over."""
    outcomes: list[Outcome] = field(default_factory=list, repr=False, compare=False)
    observations: list[dict[str, np.ndarray]] = field(default_factory=list, repr=False, compare=False)
    """Those before each action, or at least every `waypoint_stride`th. Both need a rollout that `keeps_steps`."""


class _Rollout:
    """An episode in progress."""

    def __init__(
        self, episode: Episode, policy: Policy, controller: Controller, keeps_steps: bool, nudge: Nudge | None
    ) -> None:
        self.episode, self.generator, self.controller = episode, new_generator(episode.seed), controller
        self._modalities, self._keeps_steps, self.nudge = policy.spec.modalities, keeps_steps, nudge

    def actions_until_next_request(self, chunk: np.ndarray) -> np.ndarray:
        """`chunk` has just been asked for, and is held back for as long as the latency says."""
        actions = []
        while not self.controller.should_ask:
            if self.controller.must_receive:
                self.controller.receive(chunk)
            else:
                actions.append(self.controller.next_command())
        return np.stack(actions)

    def observe(self, observation: Mapping[str, np.ndarray]) -> None:
        sentences = (str(values) for values in observation.values() if values.dtype.kind == "U")
        self.episode.task = self.episode.task or next(sentences, "")
        arrays = {
            key: self._modalities[key].convert(values, ()) if values.dtype.kind == "U" else values
            for key, values in observation.items()
        }
        self.controller.observe(arrays)
        if self._keeps_steps:
            self.episode.observations.append(arrays)

    def record(self, actions: np.ndarray, transitions: Transitions) -> None:
        episode = self.episode
        episode.actions.extend(actions[: len(transitions.outcomes)])
        episode.chunk_starts = [start for start in self.controller.chunk_starts if start < len(episode.actions)]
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
    collector: Collector = AS_IT_IS,
) -> list[Episode]:
    """One episode per seed in the simulator that `env` names, `n_envs` at a time.

    Each acts as `policy.agent(seed)` would, or given a `latency` in steps or a `join`, as `RealTimeAgent` would.
    By default there is a process for each of torch's threads.
    """
    new_controller(policy, latency, join)  # before the simulators start
    episodes = [Episode(seed) for seed in seeds]
    waiting, free = deque(episodes), list(range(min(n_envs, len(episodes))))
    processes = processes or max(1, min(torch.get_num_threads(), len(free) // ENVS_WORTH_A_PROCESS))
    running: dict[int, _Rollout] = {}
    pool = EnvPool(env, _observed_steps(policy, latency, keeps_steps), processes)
    with closing(pool), progress("Rolling out", len(episodes)) as advance:
        while running or waiting:
            starting = {free.pop(): waiting.popleft() for _ in range(min(len(free), len(waiting)))}
            for slot, observation in pool.reset({slot: episode.seed for slot, episode in starting.items()}).items():
                controller, nudge = new_controller(policy, latency, join), collector.nudge(starting[slot].seed)
                running[slot] = _Rollout(starting[slot], policy, controller, keeps_steps, nudge)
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
    obs = stacked([rollout.controller.history for rollout in rollouts], policy.spec)
    requests = [rollout.controller.ask() for rollout in rollouts]
    chunks = policy.plan(obs, [each.generator for each in rollouts], requests, nudges=[each.nudge for each in rollouts])
    require(np.isfinite(chunks).all(), "The policy gave a non-finite action. Use an earlier checkpoint.")
    return [rollout.actions_until_next_request(chunk) for rollout, chunk in zip(rollouts, chunks, strict=True)]


def new_controller(policy: Policy, latency: int, join: Join | None) -> Controller:
    """Refuses a latency or a join that the policy cannot take."""
    with as_user_errors():
        return Controller(policy.spec.metadata, latency, join or ("rtc" if latency else "plain"))


def _observed_steps(policy: Policy, latency: int, keeps_steps: bool) -> dict[str, range]:
    """For each key, the steps before a request at which the policy reads it."""
    settings = policy.spec.policy
    stride, executed = settings.waypoint_stride, settings.n_action_steps
    if keeps_steps:
        every = 1 if latency or executed % stride else stride
        return dict.fromkeys(policy.spec.obs_steps, range(0, settings.max_action_steps, every))
    # Otherwise a history may reach back past the last request, to any of the steps before that one.
    is_aligned = not latency and (executed % stride == 0 or executed >= settings.n_obs_steps)
    every = stride if is_aligned else 1
    return {key: range(0, (steps - 1) * stride + 1, every) for key, steps in policy.spec.obs_steps.items()}
