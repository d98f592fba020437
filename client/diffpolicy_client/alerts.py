"""Says when a policy is given something unlike its training data. `about` is the policy's metadata."""

from __future__ import annotations

import logging
from base64 import b64decode
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from diffpolicy_client.measures import MOVING, CameraMeasures, VectorMeasures

LOGGER = logging.getLogger("diffpolicy")
RATE_WINDOW, RATE_TOLERANCE = 9, 1.4
UNPACED_SECONDS = 0.002  # a loop that is quicker than this replays a recording
INSTRUCTION = "instruction"  # a kind of alert that only the policy's side can raise, since it takes a language model

TOO_SMALL = "is far smaller than in training. Check its units: is it in radians, where the data has degrees?"
STALLED = "has hardly changed for {steps} steps, longer than any wait in training. The policy may have stalled."
MESSAGES = {
    "outside": ("units", "is far outside the training data: {column}. Check its units, and the order of its columns."),
    "smallness": ("units", TOO_SMALL),
    "small": ("units", TOO_SMALL),
    "blank": ("blank", "is black, or all of one colour. Check the camera, its cable and its lens cap."),
    "frozen": ("frozen", "has shown the same frame for {steps} steps while the robot moved. Check the camera."),
    "swapped": ("scene", "looks like another of the cameras. Are two of them swapped?"),
    "colours": ("scene", "looks more like training with red and blue swapped. Give RGB, not OpenCV's BGR."),
    "distance": ("scene", "is unlike any frame in training. Has the camera been moved, or is it another one?"),
    "still": ("stalled", STALLED),
    "dithering": ("stalled", STALLED),
}
"""Each measure's kind of alert, and what it says of its key. Of one kind and key, the first is given."""


class Alert(NamedTuple):
    kind: str
    key: str
    """The observation that it is about, or empty."""
    message: str


class Monitor:
    """Follows one episode at a time. A policy without thresholds, such as an imported one, has no alerts."""

    def __init__(self, about: Mapping[str, Any]) -> None:
        self._columns, self._thresholds = about.get("columns", {}), about.get("thresholds", {})
        scenes = {key: np.frombuffer(b64decode(text), np.uint8) for key, text in about.get("scenes", {}).items()}
        self._cameras = CameraMeasures(scenes)
        self.reset()

    def reset(self) -> None:
        self.vectors = VectorMeasures(self._columns)
        self._cameras.reset()

    def check(self, observation: Mapping[str, np.ndarray], steps: int = 1) -> list[Alert]:
        """`observation` has the policy's own keys, and comes `steps` after the last one."""
        measures = self.vectors(observation, steps)
        measures.update(self._cameras(observation, steps, is_moving=self.vectors.motion > MOVING))
        alerts: dict[tuple[str, str], Alert] = {}
        for name, (kind, message) in MESSAGES.items():
            for key, threshold in self._thresholds.get(name, {}).items():
                if (value := measures.get((name, key), 0)) > threshold:
                    column = self._worst_column(key, observation[key].ravel()) if name == "outside" else ""
                    text = f"'{key}' {message.format(steps=round(value), column=column)}"
                    alerts.setdefault((kind, key), Alert(kind, key, text))
        return list(alerts.values())

    def _worst_column(self, key: str, values: np.ndarray) -> str:
        columns, worst = self._columns[key], int(self.vectors.excess(key, values).argmax())
        name = columns["names"][worst] if columns["names"] else f"column {worst}"
        return f"{name} is {values[worst]:.4g}, and was {columns['low'][worst]:.4g} to {columns['high'][worst]:.4g}"


class RateMonitor:
    """Compares the rate of its calls with the policy's."""

    def __init__(self, fps: float | None) -> None:
        self._fps = fps
        self._times: deque[float] = deque(maxlen=RATE_WINDOW + 1)

    def check(self) -> list[Alert]:
        self._times.append(monotonic())
        if not self._fps or len(self._times) <= RATE_WINDOW:
            return []
        period = median(np.diff(self._times))
        if period < UNPACED_SECONDS or 1 / RATE_TOLERANCE < period * self._fps < RATE_TOLERANCE:
            return []
        return [Alert("rate", "", f"The policy is called at {1 / period:.3g} Hz. Run it at {self._fps:g} Hz.")]


class AlertLog:
    """Logs each kind and key once. If `strict`, any alert raises ValueError instead."""

    def __init__(self, strict: bool = False, say: Callable[[str], None] = LOGGER.warning) -> None:
        self._strict, self._say = strict, say
        self._logged: set[tuple[str, str]] = set()

    def report(self, alerts: Sequence[Alert]) -> None:
        if self._strict and alerts:
            raise ValueError(" ".join(alert.message for alert in alerts))
        for kind, key, message in alerts:
            if (kind, key) not in self._logged:
                self._logged.add((kind, key))
                self._say(f"Alert: {message}")
