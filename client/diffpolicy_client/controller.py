"""Turns a policy's chunks into one command a step. Every agent, the rollout loop and the server use it.

At each step: `observe`; `ask` and `receive` if it says so; then `next_command`. Axes: N steps, A action.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from diffpolicy_client.limits import Limits
from diffpolicy_client.robot import Robot

Join = Literal["plain", "blend", "rtc"]
"""Switch at once; fade from the old chunk to the new; or real-time chunking, which samples a continuation."""

DELAY_WINDOW = 8


class ChunkRequest(NamedTuple):
    """What to ask the policy for."""

    steps: int
    committed: np.ndarray | None = None
    """For real-time chunking: queued actions (N,A), from the step of the request on."""
    latency: int = 0
    """How many of those are expected to run before the reply comes. The rest only guide it."""


class Controller:
    """One episode's observation history, queued actions and last command. `about` is the policy's metadata.

    A chunk starts at the step it was asked for, and takes over `latency` steps later, or with None whenever it
    arrives. One request is in flight at a time. The robot is at rest until the first chunk, so that is never stale.
    """

    def __init__(
        self, about: Mapping[str, Any], latency: int | None = 0, join: Join = "plain", limits: Limits | None = None
    ) -> None:
        if join not in get_args(Join):
            raise ValueError(f"There is no join {join!r}. Choose from: {', '.join(get_args(Join))}.")
        executed, planned = about["n_action_steps"], about["max_action_steps"]
        self._max_latency = planned // 2  # a chunk must outlast its own latency and the next one's
        if latency is not None and not (isinstance(latency, Integral) and 0 <= latency <= self._max_latency):
            raise ValueError(
                f"The latency must be 0 to {self._max_latency} steps, not {latency!r}: this policy plans "
                f"{planned} steps ahead. For more, train with a longer policy.horizon."
            )
        self.robot, self._limits, self._join_steps = Robot(about["robot"]), limits or Limits(), about["join_steps"]
        self._n_action_steps, self._latency, self._join = executed, latency, join
        # Holding on to the old chunk for longer is smoother, but it is the worse informed, and success falls.
        self._fade = max(2 if join == "blend" else 1, -(-executed // 4))
        self._steps_per_chunk = executed if latency == 0 and join == "plain" else planned
        self._history: deque[Mapping[str, Any]] = deque(maxlen=about["n_obs_steps"])
        self._delays: deque[int] = deque(maxlen=DELAY_WINDOW)
        self.last_command = np.full(about["action_dim"], np.nan, np.float32)
        """NaN if none is known. Set it if the robot was sent something else than `next_command` gave."""
        self.chunk_starts: list[int] = []
        self._step = 0
        self.drop_plan()

    def observe(self, observation: Mapping[str, Any]) -> None:
        """One time step. A key that is left out keeps its last value."""
        self._history.append({**self._history[-1], **observation} if self._history else observation)

    @property
    def history(self) -> list[Mapping[str, Any]]:
        """`n_obs_steps` observations, oldest first. As in training, the first stands in for those before it."""
        return [self._history[0]] * ((self._history.maxlen or 0) - len(self._history)) + [*self._history]

    def drop_plan(self) -> None:
        """Forget the queued actions, and any request in flight."""
        self._queue = np.empty((0, len(self.last_command)), np.float32)
        self._age, self._in_flight = 0, False  # the age of the newest request

    def forget_stale_command(self) -> None:
        """After a pause: if the robot has been moved away from its last command, go on from where it is."""
        lead = self.robot.difference(self.last_command, self.robot.holding(self._history[-1]))
        self.last_command = np.where(np.abs(lead) > self.robot.max_lead, np.nan, self.last_command)

    @property
    def expected_latency(self) -> int:
        return max(self._delays, default=self._max_latency) if self._latency is None else self._latency

    @property
    def should_ask(self) -> bool:
        if self._in_flight:
            return False
        latency = self.expected_latency
        # Ask sooner by the latency, so that no action runs longer after its observation than it would without.
        # Back-to-back requests oscillate, though, so each chunk gets a step to itself first.
        interval = min(self._n_action_steps, max(self._n_action_steps - latency, latency + 1))
        runs_low = len(self._queue) <= latency
        return not len(self._queue) or (self._age > 0 and (runs_low or self._age >= interval))

    @property
    def must_receive(self) -> bool:
        """Whether this step's action has to come from the chunk in flight, even if that means waiting."""
        return self._in_flight and (not len(self._queue) or self._age == self._latency)

    def ask(self) -> ChunkRequest:
        self._age, self._in_flight = 0, True
        if self._join != "rtc" or not len(self._queue):
            return ChunkRequest(self._steps_per_chunk)
        latency = min(self.expected_latency, len(self._queue))
        return ChunkRequest(self._steps_per_chunk, self._queue[: latency + self._fade], latency)

    def receive(self, chunk: np.ndarray, waited: bool = False) -> None:
        """Take `chunk` (N,A) over, without the actions whose steps have passed since any `ask` for it."""
        self._age *= self._in_flight
        fresh = np.array(chunk[self._age :])
        overlap = min(len(self._queue), len(fresh), self._fade)
        if self._join == "blend" and overlap:
            old_share = np.arange(overlap, 0, -1)[:, None] / (overlap + 1)
            fresh[:overlap] = self.robot.blend(self._queue[:overlap], fresh[:overlap], old_share)
        if (is_unknown := np.isnan(self.last_command)).any() and len(fresh):
            self.last_command = np.where(is_unknown, self.robot.start(self._history[-1], fresh[0]), self.last_command)
        if waited:
            self._delays.clear()  # no steps pass in a wait, so the true delay is unknown: expect the longest
        else:
            self._delays.append(self._age)
        self._queue, self._in_flight = self.robot.join(fresh, self.last_command, self._join_steps), False
        self.chunk_starts.append(self._step)

    def next_command(self) -> np.ndarray:
        """(A,), within the policy's limits and then the user's."""
        action, self._queue = self._queue[0], self._queue[1:]
        self._step, self._age = self._step + 1, self._age + 1
        self.last_command = self._limits.hold(self.robot.limit(action, self.last_command), self.last_command)
        return self.last_command.copy()

    def commands(self, chunk: np.ndarray) -> np.ndarray:
        """The commands (N,A) for a chunk that is to be run from now on, as a whole."""
        self.receive(chunk)
        return np.array([self.next_command() for _ in chunk], np.float32).reshape(chunk.shape)
