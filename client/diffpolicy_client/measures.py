"""How unusual a stream of observations is. Each measure has a name and a key, and rises with the fault that it shows.

Training takes the same measures on its own episodes, and sets each one's threshold above what it finds.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import permutations
from typing import Any

import numpy as np

from diffpolicy_client.frames import THUMBNAIL, thumbnail

Measures = dict[tuple[str, str], float]

STILL = {"still": 0.001, "dithering": 0.02}  # how far a stalled robot may stray, as a share of each column's scale
MOVING = 0.0005
MIN_MOTIONS = 3
SMALL = 25  # radians are 57 times smaller than degrees
MIN_ANGLES = 3  # fewer are all near zero too often, as a gripper is that closes on nothing
AT_ZERO = 1e-3  # of the largest value in training: smaller than radians would be
BLANK_CONTRAST = 6.0  # of 255
DISTANCE_NOISE = 0.05


def scale_of(columns: Mapping[str, Any]) -> np.ndarray:
    """Each column's range, unless that is so small that it may be the noise of a parked joint."""
    low, high = np.array(columns["low"]), np.array(columns["high"])
    return np.maximum(np.maximum(high - low, 0.01 * np.abs(high)), max(0.05 * np.max(high - low), 0.01))


def mean_motions(episode: Mapping[str, np.ndarray], columns: Mapping[str, Any], most: float = np.inf) -> np.ndarray:
    """The mean change from one of its time steps (N, columns) to the next, each counted up to `most`, as it goes on."""
    changes = np.hstack([np.diff(episode[key], axis=0) / scale_of(each) for key, each in columns.items()])
    totals = np.linalg.norm(changes, axis=1).clip(max=most).cumsum()
    return (totals / np.arange(1, len(totals) + 1))[MIN_MOTIONS - 1 :]


class VectorMeasures:
    """For one episode. `columns` has each key's `low` and `high` in training."""

    def __init__(self, columns: Mapping[str, Mapping[str, Any]]) -> None:
        self._ranges = {key: (np.array(each["low"]), np.array(each["high"])) for key, each in columns.items()}
        self._scales = {key: scale_of(each) for key, each in columns.items()}
        self._durations: Measures = defaultdict(float)
        self._anchors: dict[str, np.ndarray] = {}
        self._last: np.ndarray | None = None
        self.motion = np.inf
        """The largest change since the last observation, as a share of its column's scale."""

    def __call__(self, observation: Mapping[str, np.ndarray], steps: int) -> Measures:
        """`steps` have passed since the last call."""
        if not self._ranges:
            return {}
        measures, scaled = {}, []
        for key in self._ranges:
            values = observation[key].ravel()
            measures["outside", key] = float(self.excess(key, values).max())
            measures["smallness", key] = smallness = self._smallness(key, values)
            self._count(("small", key), smallness > SMALL, steps)
            scaled.append(values / self._scales[key])
        pose = np.concatenate(scaled)
        for name, tolerance in STILL.items():
            is_still = name in self._anchors and np.abs(pose - self._anchors[name]).max() <= tolerance
            self._count((name, next(iter(self._ranges))), is_still, steps)
            if not is_still:
                self._anchors[name] = pose
        self.motion, self._last = 0.0 if self._last is None else np.abs(pose - self._last).max(), pose
        return measures | self._durations

    def excess(self, key: str, values: np.ndarray) -> np.ndarray:
        """How far each column lies outside its range, in its scale."""
        low, high = self._ranges[key]
        return np.maximum(low - values, values - high) / self._scales[key]

    def _smallness(self, key: str, values: np.ndarray) -> float:
        """How many times smaller than their largest in training the columns that may be degrees are."""
        low, high = self._ranges[key]
        reach = np.maximum(-low, high)
        counted = reach > math.tau
        if counted.sum() < MIN_ANGLES:
            return 0.0
        shares = np.sort(np.abs(values[counted]) / reach[counted])
        share = float(shares[3 * len(shares) // 4])  # a few columns, such as a gripper's, may keep their units
        return 1 / share if share > AT_ZERO else 0.0

    def _count(self, name: tuple[str, str], holds: bool, steps: int) -> None:
        self._durations[name] = self._durations[name] + steps if holds else 0


class CameraMeasures:
    """For one episode. `scenes` has each camera's thumbnails (N, *THUMBNAIL, 3) of training frames."""

    def __init__(self, scenes: Mapping[str, np.ndarray]) -> None:
        self._scenes = {key: _directions(thumbnails) for key, thumbnails in scenes.items()}
        self.reset()

    def reset(self) -> None:
        self._last: dict[str, np.ndarray] = {}
        self._frozen = dict.fromkeys(self._scenes, 0)

    def __call__(self, observation: Mapping[str, np.ndarray], steps: int, is_moving: bool) -> Measures:
        """The frames must not be written to afterwards."""
        measures: Measures = {}
        views = {}
        for key in self._scenes:
            frame, small = observation[key], thumbnail(observation[key])
            is_same = key in self._last and _are_same(frame, self._last[key])
            self._last[key], self._frozen[key] = frame, self._frozen[key] + steps * is_moving if is_same else 0
            is_blank = np.abs(small - small[0, 0]).max() < BLANK_CONTRAST
            measures["blank", key], measures["frozen", key] = float(is_blank), self._frozen[key]
            if not is_blank:
                views[key] = _directions(small).reshape(-1, 3)
        # A moving camera is always far from the known scenes, so also ask whether a correction would bring it nearer.
        own = {key: self._distance(view, key) for key, view in views.items()}
        for key, view in views.items():
            measures["distance", key] = own[key]
            measures["colours", key] = own[key] / self._distance(view[:, ::-1], key) - 1
        crossed = {(key, other): self._distance(views[key], other) for key, other in permutations(views, 2)}
        for key, other in crossed:
            gain = (own[key] + own[other]) / (crossed[key, other] + crossed[other, key]) - 1
            measures["swapped", key] = max(gain, measures.get(("swapped", key), -1))
        return measures

    def _distance(self, direction: np.ndarray, key: str) -> float:
        """To the nearest of that camera's scenes."""
        similarity = np.einsum("nd,d->n", self._scenes[key], direction.ravel()).max(initial=0)
        return math.sqrt(max(2 - 2 * float(similarity), 0) + DISTANCE_NOISE**2)


def _are_same(frame: np.ndarray, other: np.ndarray) -> bool:
    """A few rows nearly always tell, and sooner."""
    return np.array_equal(frame[::16], other[::16]) and np.array_equal(frame, other)


def _directions(thumbnails: np.ndarray) -> np.ndarray:
    """Unit vectors, which neither exposure nor contrast changes."""
    rows = thumbnails.reshape(-1, 3 * THUMBNAIL[0] * THUMBNAIL[1]).astype(np.float32)
    rows -= rows.mean(1, keepdims=True)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-6)
