"""The ranges of vectors, and where they are not finite, jump or stand still."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diffpolicy.inspection.sampling import Span

CONSTANT_RANGE = 1e-6  # as for the normaliser
JUMP_SHARE = 0.25  # of the column's range
JITTER = 0.1  # a step below this, and below this share of the key's wider ranges, is a resting joint's and no jump
JUMP_FACTOR = 10  # times the episode's usual step
USUAL_STEP = 0.9  # a quantile of the steps that are not zero
IDLE_SHARE = 0.01  # of the column's range, within the shortest idle span
NOISE_SHARE = 0.05  # a column whose mean step is this much of its range tells nothing about standing still


class Anomaly(NamedTuple):
    episode: int
    frame: int
    column: int
    size: float = 0.0


class VectorStats:
    """Statistics of the finite values in each column of one key."""

    def __init__(self, width: int) -> None:
        self.low, self.high = np.full(width, np.nan), np.full(width, np.nan)
        self.frames = self.bad_frames = 0
        self.not_finite: dict[int, Anomaly] = {}
        """The first in each episode."""
        self.jumps: list[Anomaly] = []
        """The largest of each column in each span."""
        self._path_length = np.zeros(width)

    def add(self, span: Span, values: np.ndarray) -> None:
        """`values` (frames, columns)."""
        self.low = np.fmin(self.low, np.fmin.reduce(values))
        self.high = np.fmax(self.high, np.fmax.reduce(values))
        self._path_length += np.nansum(np.abs(np.diff(values, axis=0)), axis=0)
        self.frames += len(values)
        if (bad := np.isnan(values)).any():
            self.bad_frames += int(bad.any(axis=1).sum())
            frame, column = divmod(int(bad.argmax()), bad.shape[1])
            self.not_finite.setdefault(span.episode, Anomaly(span.episode, span.start + frame, column))

    @property
    def range(self) -> np.ndarray:
        return self.high - self.low

    @property
    def constant(self) -> np.ndarray:
        return self.range <= CONSTANT_RANGE

    @property
    def smooth(self) -> np.ndarray:
        return ~self.constant & (self._path_length <= NOISE_SHARE * self.range * self.frames)

    def travel(self, values: np.ndarray) -> np.ndarray:
        """The share of its range that each smooth column covers in `values`."""
        return np.asarray(np.ptp(values[:, self.smooth], axis=0) / self.range[self.smooth])

    def largest_jumps(self) -> list[Anomaly]:
        return sorted(self.jumps, key=lambda jump: -jump.size / self.range[jump.column])

    def find_jumps(self, span: Span, values: np.ndarray) -> None:
        """Once the ranges are known. A column that only ever switches, as a gripper's command does, has none."""
        if len(values) < 3 or not (varying := self.range > CONSTANT_RANGE).any():
            return
        steps = np.nan_to_num(np.abs(np.diff(values, axis=0)))
        largest = steps.max(axis=0)
        floor = JITTER * min(1.0, np.quantile(self.range[varying], 0.75, method="lower"))
        suspects = np.flatnonzero(varying & (largest > np.maximum(JUMP_SHARE * self.range, floor)))
        for column in sorted(suspects, key=lambda column: -largest[column] / self.range[column]):
            moves = steps[steps[:, column] > 0, column]
            if largest[column] > JUMP_FACTOR * np.quantile(moves, USUAL_STEP, method="lower"):
                frame = span.start + int(steps[:, column].argmax()) + 1
                self.jumps.append(Anomaly(span.episode, frame, int(column), float(largest[column])))


def idle_spans(span: Span, keys: Sequence[tuple[VectorStats, np.ndarray]], shortest: int) -> list[Span]:
    """Where nothing in `keys`, each with its values in the span, moves for at least `shortest` frames."""
    if not any(columns.smooth.any() for columns, _ in keys) or span.stop - span.start < shortest:
        return []
    low = high = np.hstack([values[:, columns.smooth] / columns.range[columns.smooth] for columns, values in keys])
    window = 1
    while window < shortest:  # doubles the window over which each row holds the extremes
        shift = min(window, shortest - window)
        low, high = np.minimum(low[:-shift], low[shift:]), np.maximum(high[:-shift], high[shift:])
        window += shift
    still = (high - low <= IDLE_SHARE).all(axis=1)
    covered = np.convolve(still, np.ones(shortest)) > 0
    return [Span(span.episode, span.start + run.start, span.start + run.stop) for run in runs(covered)]


def runs(mask: np.ndarray) -> list[range]:
    """Where it is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
