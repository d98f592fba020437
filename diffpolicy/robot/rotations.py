"""Finds the columns of a recording that jump although the robot does not: wrapping angles and flipping rotations."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np


class Wrap(NamedTuple):
    """Of an angle that jumps from one end of its range to the other."""

    period: float
    middle: float


class Rotation(NamedTuple):
    """Either order of a quaternion's columns serves, as both describe some rotation and convert back."""

    start: int
    format: Literal["axis_angle", "quaternion_xyzw"]

    @property
    def columns(self) -> range:
        return range(self.start, self.start + (3 if self.format == "axis_angle" else 4))


def find_rotations(episodes: Sequence[np.ndarray]) -> list[Rotation]:
    """Of episodes (N,W): neighbouring columns that all change sign at once, at the norm where that means the same."""
    before, after = (np.concatenate([x[part] for x in episodes]) for part in (slice(-1), slice(1, None)))
    found: dict[Rotation, float] = {}
    for start in range(before.shape[1]):
        for rotation, norm in ((Rotation(start, "quaternion_xyzw"), 1.0), (Rotation(start, "axis_angle"), math.pi)):
            if rotation.columns.stop > before.shape[1]:
                continue
            a, b = before[:, rotation.columns] / norm, after[:, rotation.columns] / norm
            norms, jumps = np.linalg.norm(a, axis=1), np.linalg.norm(a - b, axis=1) > 1
            is_valid = jumps.any() and norms.max() < 1.01 and (norm == math.pi or norms.min() > 0.99)
            if (
                is_valid
                and norms[jumps].min() > 0.9
                and (misfit := np.linalg.norm((a + b)[jumps], axis=1).mean()) < 0.1
            ):
                found[rotation] = float(misfit)
    rotations: list[Rotation] = []
    for rotation in sorted(found, key=found.__getitem__):
        if all(set(rotation.columns).isdisjoint(other.columns) for other in rotations):
            rotations.append(rotation)
    return sorted(rotations)


def find_wraps(episodes: Sequence[np.ndarray], rotations: Sequence[Rotation]) -> list[Wrap | None]:
    taken = {column for rotation in rotations for column in rotation.columns}
    return [None if c in taken else _wrap([x[:, c] for x in episodes]) for c in range(episodes[0].shape[1])]


def unwrapped(values: np.ndarray, wraps: Sequence[Wrap | None]) -> np.ndarray:
    values = values.copy()
    for column, wrap in enumerate(wraps):
        if wrap:
            values[:, column] = np.unwrap(values[:, column], period=wrap.period)
    return values


def _wrap(series: Sequence[np.ndarray]) -> Wrap | None:
    """Of a column, episode by episode, that leaps between its ends and otherwise moves by little."""
    values, steps = np.concatenate(series), np.concatenate([np.diff(x) for x in series])
    low, high, span = values.min(), values.max(), np.ptp(values)
    leaps = np.abs(steps) > 0.8 * span
    if not leaps.any() or ((np.abs(steps) > 0.3 * span) & ~leaps).sum() > 0.2 * leaps.sum():
        return None
    # A switch or a saturated column rests exactly on an end. A wrap lands near both, at a new place each time.
    rests = max(np.mean(values == low), np.mean(values == high)) > 0.05
    period = next((turn for turn in (math.tau, 360.0) if 0.97 * turn < span <= 1.001 * turn), span)
    goes_round = (
        np.mean(np.abs(values - (low + high) / 2) < 0.4 * span) > 0.1
    )  # else only its unit tells it from a switch
    if rests or not (goes_round or period != span) or np.median(np.abs(steps[leaps])) < 0.9 * span:
        return None
    return Wrap(float(period), float(low + high) / 2)
