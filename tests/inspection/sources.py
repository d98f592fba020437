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


def recording(episodes=3, frames=120):
    """Episodes of an arm that goes round before a camera, each on a slightly different path."""
    random, recorded = np.random.default_rng(0), []
    for _ in range(episodes):
        time = np.arange(frames + 2) / 12 + random.uniform(0, 0.3)
        targets = random.uniform(0.9, 1) * np.stack([np.sin(time), np.cos(time)], axis=1)
        recorded.append({"action": targets[2:], "state": targets[:-2], "camera": filmed(targets[:-2])})
    return recorded


def filmed(positions):
    """A bright disc before a textured wall, with a sensor's noise. It is in view from -1 to 1."""
    y, x = np.mgrid[:64, :64].astype(np.float32)
    centres = (32 + 22 * positions[:, :, None, None]).astype(np.float32)
    disc = (9 - np.hypot(x - centres[:, 0], y - centres[:, 1])).clip(0, 1)
    noise = np.random.default_rng(0).integers(-3, 4, disc.shape, np.int8)
    grey = (70 + 30 * np.sin(x / 3) * np.cos(y / 5)) * (1 - disc) + 230 * disc + noise
    return grey.astype(np.uint8)[..., None].repeat(3, axis=-1)
