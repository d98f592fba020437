"""A control loop's view of a policy that answers in chunks, here or across a network."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

import numpy as np

from diffpolicy_client import protocol
from diffpolicy_client.limits import Limits
from diffpolicy_client.schedule import Join, Schedule


class Planner(Protocol):
    metadata: dict[str, Any]

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]: ...


class ChunkAgent:
    """Takes one observation at a time, and has the next chunk computed in a thread while the current one runs.

    With `latency=None` a chunk takes over as soon as it arrives. With a number it does so exactly that many steps
    after it was asked for, which makes an episode repeatable. `act` waits for a chunk only when it has to.
    """

    def __init__(self, planner: Planner, seed: int | None, latency: int | None, join: Join) -> None:
        metadata = planner.metadata
        if metadata.get("format_version") != protocol.FORMAT_VERSION:
            raise ValueError("An agent needs `diffpolicy serve` of this client's version. For other servers use infer.")
        self._planner, self._seed, self._latency, self._join = planner, seed, latency, join
        self._limits = Limits(**metadata["limits"])
        self._sends_commands = metadata.get(protocol.PREVIOUS_ACTION, False)
        self._worker = ThreadPoolExecutor(1, "diffpolicy-agent")
        self._reply: Future[dict[str, Any]] | None = None
        self.reset()

    def reset(self, seed: int | None = None, last_action: Any = None) -> None:
        """Start an episode: forget past frames and queued actions, and restart the noise.

        `seed` replaces the agent's own for this episode. `last_action` is where the robot stands, so that a
        largest step holds for the first action too.
        """
        if self._reply:
            wait([self._reply])
        metadata, seed = self._planner.metadata, self._seed if seed is None else seed
        self._schedule = Schedule(metadata["n_action_steps"], metadata["max_action_steps"], self._latency, self._join)
        self._history: deque[dict[str, Any]] = deque(maxlen=metadata["n_obs_steps"])
        self._last_action = None if last_action is None else np.array(last_action, np.float32)
        self._commands = np.full((metadata["n_obs_steps"], metadata["action_dim"]), np.nan, np.float32)
        self._commands[-1] = np.nan if last_action is None else last_action
        self._reset_fields = {protocol.RESET: True, protocol.SEED: seed}
        self._reply = None
        self.pauses = 0
        """How often in this episode, after its first step, `act` has had to wait for the policy."""

    def act(self, observation: Mapping[str, Any]) -> np.ndarray:
        """{key: array} for one time step -> the action (A,). Once a request has failed, it raises until `reset`."""
        self._history.append(self._copied(observation))
        if self._sends_commands and observation.get(protocol.PREVIOUS_ACTION) is not None:
            self._commands[-1] = observation[protocol.PREVIOUS_ACTION]  # the last action, as it was really sent
        self._take_reply()
        if self._schedule.should_ask:
            self._reply = self._worker.submit(self._planner.infer, self._request())
            self._take_reply()
        self._last_action = self._limits.hold(self._schedule.pop()[None], self._last_action)[0]
        self._commands = np.vstack([self._commands[1:], self._last_action])
        return self._last_action.copy()

    def _take_reply(self) -> None:
        if self._reply is None:
            return
        arrived = self._reply.done()
        if self._schedule.must_receive or (arrived and (self._latency is None or self._reply.exception())):
            actions = self._reply.result()["actions"]
            self.pauses += bool(self._schedule.chunk_starts) and not arrived
            self._schedule.receive(actions, waited=not arrived)
            self._reply = None

    def _request(self) -> dict[str, Any]:
        """It holds the whole history, in which the first observation stands in for those before it."""
        history = [self._history[0]] * (self._planner.metadata["n_obs_steps"] - len(self._history)) + [*self._history]
        request = {
            key: newest if isinstance(newest, str) else np.stack([obs[key] for obs in history])
            for key, newest in history[-1].items()
        }
        if self._sends_commands:
            request[protocol.PREVIOUS_ACTION] = self._commands.copy()
        chunk, reset, self._reset_fields = self._schedule.ask(), self._reset_fields, {}
        return {
            **request,
            **reset,
            protocol.STEPS: chunk.steps,
            protocol.COMMITTED: chunk.committed,
            protocol.LATENCY: chunk.latency,
            protocol.LAST_ACTION: self._last_action,
        }

    def _copied(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """The keys that the policy uses. Drivers often write each frame into the same buffer."""
        expected, copied = self._planner.metadata["observations"], {}
        for key, description in expected.items():
            is_text, shape = description["kind"] == "text", tuple(description["shape"])
            name = "prompt" if is_text and key not in observation and "prompt" in observation else key
            if name not in observation:
                raise ValueError(f"The observation '{key}' is missing. This policy takes {list(expected)}.")
            values = np.asarray(observation[name]).copy()
            if description["kind"] == "depth" and values.shape in (shape[:2], (1, *shape[:2])):
                values = values.reshape(shape)
            if values.shape != shape:
                raise ValueError(f"'{name}' has shape {values.shape}; one time step of it is {shape}.")
            if values.dtype.kind not in ("U" if is_text else "biuf"):
                raise ValueError(f"'{name}' is {values.dtype}; give it as {description['dtype']}.")
            copied[name] = values.item() if is_text else values
        return copied
