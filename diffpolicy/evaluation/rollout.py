"""The one rollout loop. An episode's result depends on its seed alone, up to float rounding."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from diffpolicy.console import progress
from diffpolicy.envs import Environment
from diffpolicy.errors import require
from diffpolicy.policy import Policy
from diffpolicy.policy.history import History
from diffpolicy.policy.inputs import checked_observations, new_generator
from diffpolicy.policy.spec import PolicySpec


@dataclass
class Episode:
    seed: int
    score: float = 0.0
    success: bool = False
    actions: list[np.ndarray] = field(default_factory=list, repr=False, compare=False)


def roll_out(policy: Policy, make_env: Callable[[], Environment], seeds: Sequence[int], n_envs: int) -> list[Episode]:
    """One episode per seed, `n_envs` at a time. Each acts as `policy.agent(seed)` would."""
    episodes = [Episode(seed) for seed in seeds]
    waiting = deque(episodes)
    running = [_Run(make_env(), waiting.popleft(), policy.spec) for _ in range(min(n_envs, len(episodes)))]
    with progress("Rolling out", len(episodes)) as advance:
        while running:
            windows = [run.history.window() for run in running]
            obs = {key: torch.cat([window[key] for window in windows]) for key in windows[0]}
            chunks = policy.plan(obs, [run.generator for run in running])
            require(np.isfinite(chunks).all(), "The policy gave a non-finite action. Use an earlier checkpoint.")
            going_on = []
            for run, chunk in zip(running, chunks, strict=True):
                if run.execute(chunk):
                    going_on.append(run)
                    continue
                advance()
                if waiting:
                    going_on.append(_Run(run.env, waiting.popleft(), policy.spec))
            running = going_on
    return episodes


def check_compatible(spec: PolicySpec, env: Environment) -> None:
    name = type(env).__name__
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


class _Run:
    """An episode in progress."""

    def __init__(self, env: Environment, episode: Episode, spec: PolicySpec) -> None:
        self.env, self.episode, self.spec = env, episode, spec
        self.generator = new_generator(episode.seed)
        self.history = History(spec.policy.n_obs_steps)
        env.reset(episode.seed)
        self._observe()

    def execute(self, chunk: np.ndarray) -> bool:
        """Returns whether the episode goes on."""
        for number, action in enumerate(chunk, start=1):
            outcome = self.env.step(action)
            self.episode.actions.append(action)
            self.episode.score = max(self.episode.score, outcome.score)
            self.episode.success |= outcome.success
            if outcome.done:
                return False
            if len(chunk) - number < self.history.steps:  # earlier frames would drop out unseen
                self._observe()
        return True

    def _observe(self) -> None:
        self.history.push(checked_observations(self.env.observe(self.spec.obs_shapes), self.spec, history=False))
