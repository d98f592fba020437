"""Records Meta-World's scripted experts."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np

from diffpolicy.envs.gym.env import GymnasiumEnv
from diffpolicy.envs.metaworld import env as metaworld
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import import_extra, require

DEMOS_VERSION = 1  # names the cached recordings: raise it when they change
IMAGE_SIZE = 96
FIRST_TEST_SEED = 100_000
MAX_FAILURES_IN_A_ROW = 30


def record_demonstrations(task: str, episodes: int, with_images: bool) -> Iterator[dict[str, np.ndarray]]:
    """Successful episodes from seed 0 upwards, each {key: (T, ...)}."""
    new_expert = import_extra("metaworld.policies", "metaworld").ENV_POLICY_MAP[task]
    cameras: dict[str, Any] = {"image": "render"} if with_images else {}
    env = GymnasiumEnv(metaworld.ID, {"task": task, "size": IMAGE_SIZE}, observations=cameras)
    seeds = iter(range(FIRST_TEST_SEED))
    with closing(env), progress("Recording demonstrations", episodes) as advance:
        for _ in range(episodes):
            attempts = ((seed, _attempt(env, new_expert(), seed)) for seed in islice(seeds, MAX_FAILURES_IN_A_ROW))
            seed, episode = next(((seed, episode) for seed, episode in attempts if episode), (0, {}))
            require(episode, f"Meta-World's expert for {task} keeps failing. Choose another task, or fewer episodes.")
            if with_images:  # by replay, so that no failure is drawn
                episode["image"] = np.stack(list(_pictures(env, seed, episode["action"])))
            yield episode
            advance()


def _attempt(env: GymnasiumEnv, expert: Any, seed: int) -> dict[str, np.ndarray]:
    """Empty if the expert fails."""
    env.reset(seed)
    states, actions = [], []
    while True:
        states.append(env.observe(["state"])["state"])
        with warnings.catch_warnings(action="ignore"):  # that its actions exceed the range
            wanted = expert.get_action(states[-1].astype(np.float64))
        actions.append(np.clip(wanted, -1, 1).astype(np.float32))  # what the arm really does
        outcome = env.step(actions[-1])
        if outcome.done:
            return {"state": np.stack(states), "action": np.stack(actions)} if outcome.success else {}


def _pictures(env: GymnasiumEnv, seed: int, actions: np.ndarray) -> Iterator[np.ndarray]:
    env.reset(seed)
    for action in actions:
        yield env.render()
        env.step(action)
