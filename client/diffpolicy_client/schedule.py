"""When to ask for a chunk, and how it takes over from the one before. Time is counted in control steps."""

from __future__ import annotations

from collections import deque
from numbers import Integral
from typing import Literal, NamedTuple, get_args

import numpy as np

from diffpolicy_client.action_space import ActionSpace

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


class Schedule:
    """One episode's queue of actions. At each step, `receive` and `ask` as need be, and then `pop`.

    A chunk starts at the step it was asked for, and takes over `latency` steps later, or with None whenever it
    arrives. One request is in flight at a time. The robot is at rest until the first chunk, so that is never stale.
    """

    def __init__(
        self,
        n_action_steps: int,
        max_action_steps: int,
        latency: int | None,
        join: Join,
        space: ActionSpace | None = None,
    ) -> None:
        if join not in get_args(Join):
            raise ValueError(f"There is no join {join!r}. Choose from: {', '.join(get_args(Join))}.")
        self._max_latency = max_action_steps // 2  # a chunk must outlast its own latency and the next one's
        if latency is not None and not (isinstance(latency, Integral) and 0 <= latency <= self._max_latency):
            raise ValueError(
                f"The latency must be 0 to {self._max_latency} steps, not {latency!r}: this policy plans "
                f"{max_action_steps} steps ahead. For more, train with a longer policy.horizon."
            )
        self._n_action_steps, self._latency, self._join = n_action_steps, latency, join
        # Holding on to the old chunk for longer is smoother, but it is the worse informed, and success falls.
        self._fade = max(2, n_action_steps // 4) if join == "blend" else max(1, n_action_steps // 4)
        self.steps_per_chunk = n_action_steps if latency == 0 and join == "plain" else max_action_steps
        self.chunk_starts: list[int] = []
        self._space, self._queue = space or ActionSpace(), np.empty((0, 0), np.float32)
        self._last_action: np.ndarray | None = None
        self._delays: deque[int] = deque(maxlen=DELAY_WINDOW)
        self._step, self._age, self._in_flight = 0, 0, False  # the age of the newest request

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
            return ChunkRequest(self.steps_per_chunk)
        latency = min(self.expected_latency, len(self._queue))
        return ChunkRequest(self.steps_per_chunk, self._queue[: latency + self._fade], latency)

    def receive(self, chunk: np.ndarray, waited: bool = False) -> None:
        """Take `chunk` (N,A) over, without the actions whose steps have passed since it was asked for."""
        fresh = np.array(chunk[self._age :])
        overlap = min(len(self._queue), len(fresh), self._fade)
        if self._join == "blend" and overlap:
            old_share = np.arange(overlap, 0, -1)[:, None] / (overlap + 1)
            fresh[:overlap] = self._space.blend(self._queue[:overlap], fresh[:overlap], old_share)
        if self._age:  # the policy did not know where the robot would be by now
            fresh = self._space.speed.hold(fresh, self._last_action)
        if waited:
            self._delays.clear()  # no steps pass in a wait, so the true delay is unknown: expect the longest
        else:
            self._delays.append(self._age)
        self._queue, self._in_flight = fresh, False
        self.chunk_starts.append(self._step)

    def pop(self) -> np.ndarray:
        action, self._queue = self._queue[0], self._queue[1:]
        self._step, self._age = self._step + 1, self._age + 1
        self._last_action = action
        return action
