"""A policy in a control loop."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from diffpolicy.policy.history import History
from diffpolicy.policy.inputs import checked_observations, new_generator

if TYPE_CHECKING:
    from diffpolicy.policy.policy import Policy


class Agent:
    """Takes one observation at a time, and plans a new chunk whenever the last one is used up."""

    def __init__(self, policy: Policy, seed: int | None = None) -> None:
        self._policy, self._seed = policy, seed
        self.reset()

    def reset(self) -> None:
        """Start an episode: forget past frames and queued actions, and restart the noise from the seed."""
        self._generator = new_generator(self._seed)
        self._history = History(self._policy.n_obs_steps)
        self._queue: deque[np.ndarray] = deque()
        self._camera_states: dict[str, Any] = {}

    def act(self, observation: Mapping[str, ArrayLike]) -> np.ndarray:
        """{key: array} for one moment -> the action (A,)."""
        policy = self._policy
        moment = checked_observations(observation, policy.spec, history=False)
        streamed = None
        if policy.streams:
            frames = {key: moment.pop(key)[None, None] for key in policy.spec.cameras}
            streamed, self._camera_states = policy.stream(frames, self._camera_states)
        self._history.push(moment)
        if not self._queue:
            self._queue.extend(policy.plan(self._history.window(), [self._generator], streamed=streamed)[0])
        return self._queue.popleft()
