"""Records the scripted expert under the keys of the official Push-T dataset."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from diffpolicy.envs.pusht.env import PushT
from diffpolicy.envs.pusht.expert import expert_action
from diffpolicy.utils.console import progress

DEMOS_VERSION = 1  # names the cached recordings: raise it when the expert changes
STORED_NAMES = {"state": "state", "keypoint": "keypoint", "image": "img"}


def record_demonstrations(episodes: int, with_images: bool) -> Iterator[dict[str, np.ndarray]]:
    """Successful episodes from seed 0 upwards, each {key: (T, ...)}."""
    env = PushT()
    keys = [key for key in STORED_NAMES if with_images or key != "image"]
    attempts = (_attempt(env, seed, keys) for seed in count())
    with progress("Recording demonstrations", episodes) as advance:
        for _ in range(episodes):
            frames = next(filter(None, attempts))
            yield {STORED_NAMES.get(key, key): np.stack([frame[key] for frame in frames]) for key in frames[0]}
            advance()


def _attempt(env: PushT, seed: int, keys: list[str]) -> list[dict[str, np.ndarray]] | None:
    env.reset(seed)
    frames = []
    while True:
        obs = env.observe(keys)
        action = expert_action(obs["state"].astype(np.float64)).astype(np.float32)
        frames.append(obs | {"action": action})
        outcome = env.step(action)
        if outcome.done:
            return [*frames, env.observe(keys) | {"action": action}] if outcome.success else None
