"""What the rollout loop needs from a simulator."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np


class Outcome(NamedTuple):
    score: float
    """Of this step, from 0 to 1. An episode scores its best step."""
    success: bool
    done: bool


class Environment(Protocol):
    """Deterministic given the seed and the actions. Observing is separate from stepping, since rendering is slow.

    It may also have a `close()`, and a `place_actions(actions)` with which videos show the plan (see `PushT`).
    """

    obs_shapes: Mapping[str, tuple[int, ...]]
    action_dim: int
    fps: int

    def reset(self, seed: int) -> None: ...

    def step(self, action: np.ndarray) -> Outcome: ...

    def observe(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        """New arrays: uint8 for cameras, str for text, float32 for the rest."""

    def render(self) -> np.ndarray:
        """A frame for videos: (H,W,3) uint8. Where there can be none, a `UserError` says why."""


def close_env(env: Environment) -> None:
    if close := getattr(env, "close", None):
        close()
