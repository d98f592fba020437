"""Datasets in memory, with whatever fault a test plants."""

from pathlib import Path

import numpy as np

from diffpolicy.data.keys import TEXT, KeyInfo
from diffpolicy.data.source import EpisodeSource


class Arrays(EpisodeSource):
    """Each key holds (episodes, frames, ...)."""

    path = Path("arrays")

    def __init__(self, **arrays):
        self.arrays = arrays
        self.keys = {k: TEXT if v.dtype.kind == "U" else KeyInfo(v.shape[2:], v.dtype) for k, v in arrays.items()}
        self.episode_lengths = [arrays["action"].shape[1]] * len(arrays["action"])

    def read(self, key, episode, start, stop):
        return self.arrays[key][episode, start:stop]

    def label(self, episode):
        return f"demo_{episode}"


def moving(episodes=3, frames=100):
    """Two joints that never rest together, and a gripper that switches."""
    time = np.linspace(0, 6, frames) + np.arange(episodes)[:, None] / 10
    action = np.stack([np.sin(time), np.cos(time), time > 3], axis=-1)
    return {"action": action, "state": 0.9 * action}
