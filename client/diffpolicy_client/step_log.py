"""Hands every step of an episode to a server that records, in batches, while the robot goes on."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from diffpolicy_client import protocol
from diffpolicy_client.inputs import shrunk


class StepLog:
    """It does nothing for other servers. `submit` takes a function that builds a request."""

    def __init__(self, about: Mapping[str, Any], submit: Callable[[Callable[[], dict[str, Any]]], Future]) -> None:
        self._about, self._submit = about, submit
        self._steps: list[dict[str, Any]] = []
        self._replies: deque[Future] = deque()

    def add(self, observation: Mapping[str, Any], action: np.ndarray, marks: Mapping[str, Any]) -> None:
        if not self._about.get("records"):
            return
        flags = {key: bool(marks[key]) for key in protocol.MARKS if marks.get(key) is not None}
        self._steps.append({**observation, **flags, protocol.ACTION: action})
        if len(self._steps) > self._about["max_action_steps"]:  # no chunks are asked for while a person acts
            self.send()

    def correct(self, action: np.ndarray) -> None:
        """The last step's action, as it was really sent."""
        if self._steps and not np.isnan(action).any():
            self._steps[-1][protocol.ACTION] = action

    def send(self) -> None:
        """All but the last step, whose action may yet be corrected and whose outcome marked."""
        if len(self._steps) > 1:
            self._replies.append(self._submit(partial(self._request, self._steps[:-1], is_end=False)))
            del self._steps[:-1]
        while self._replies and self._replies[0].done():
            self._replies.popleft().result()

    def finish(self, success: bool | None = None) -> None:
        """End the episode, and wait until the server has all of it."""
        steps, self._steps = self._steps, []
        if steps:
            if success is not None:
                steps[-1][protocol.SUCCESS] = bool(success)
            self._replies.append(self._submit(partial(self._request, steps, is_end=True)))
        while self._replies:
            self._replies.popleft().result()

    def _request(self, steps: list[dict[str, Any]], is_end: bool) -> dict[str, Any]:
        steps = [shrunk(step, self._about) for step in steps]
        return {protocol.AGENT: True, protocol.RECORD: steps, protocol.END: is_end}
