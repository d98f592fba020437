"""A policy in a control loop."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from diffpolicy.data.windows import PREVIOUS_ACTION, Observations
from diffpolicy.policy.history import History
from diffpolicy.policy.inputs import checked_commands, checked_observations
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.random import new_generator


class Planner(Protocol):
    """What an agent uses of a `Policy`."""

    spec: PolicySpec
    streamed_keys: list[str]

    @property
    def plan(self) -> Callable[..., np.ndarray]: ...

    @property
    def stream(self) -> Callable[..., tuple[Observations, dict[str, Any]]]: ...


class Agent:
    """Takes one observation at a time, and plans a new chunk whenever the last one is used up."""

    def __init__(self, policy: Planner, seed: int | None = None) -> None:
        self._policy, self._seed = policy, seed
        self.reset()

    def reset(self) -> None:
        """Start an episode: forget past frames and queued actions, and restart the noise from the seed."""
        self._generator = new_generator(self._seed)
        self._history = History(self._policy.spec)
        self._queue: deque[np.ndarray] = deque()
        self._camera_states: dict[str, Any] = {}

    def act(self, observation: Mapping[str, ArrayLike]) -> np.ndarray:
        """{key: array} for one time step -> the action (A,).

        If the last action was changed before it was sent, as by a limit, give what was sent as `previous_action`.
        """
        policy, streamed = self._policy, None
        obs = checked_observations(observation, policy.spec, history=False)
        if policy.spec.continuity.is_on and observation.get(PREVIOUS_ACTION) is not None:
            self._history.commands[-1] = checked_commands(observation[PREVIOUS_ACTION], (policy.spec.action_dim,))
        if frames := {key: obs.pop(key)[None, None] for key in policy.streamed_keys}:
            streamed, self._camera_states = policy.stream(frames, self._camera_states)
        self._history.push(obs)
        if not self._queue:
            self._queue.extend(policy.plan(self._history.window(), [self._generator], streamed=streamed)[0])
        self._history.push_commands(self._queue[0][None])
        return self._queue.popleft()
