"""Tells from two recordings of the same columns whether they are in other units or another order."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from diffpolicy.data.problems import Conflict, Problem
from diffpolicy.utils.text import listed

MIN_FACTOR = 8
MIN_DISTANCE, CLOSER = 0.08, 5  # between two columns' ranges, in their spans; and how much better another must fit
BY_CHANCE = 0.03  # of very many columns, so many may fit each other's places
UNITS = {
    180 / math.pi: ("degrees", "radians"),
    1000: ("millimetres", "metres"),
    100: ("centimetres or percent", "metres or fractions"),
    4096 / math.tau: ("servo ticks", "radians"),
    4096 / 360: ("servo ticks", "degrees"),
}
"""The likeliest first."""


class Ranges(NamedTuple):
    """Each is (columns,)."""

    low: np.ndarray
    high: np.ndarray
    max_step: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        return cls(values.min(0), values.max(0), np.abs(np.diff(values, axis=0)).max(0, initial=0))

    @classmethod
    def over(cls, parts: Sequence[Self]) -> Self:
        low, high, max_step = np.stack(parts, axis=1)
        return cls(low.min(0), high.max(0), max_step.max(0))

    @property
    def span(self) -> np.ndarray:
        return self.high - self.low

    @property
    def magnitude(self) -> np.ndarray:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def moves(self) -> np.ndarray:
        return self.span > 1e-6 * self.magnitude

    @property
    def is_smooth(self) -> np.ndarray:
        """And not noise or a switch."""
        return self.max_step < self.span / 3


def mismatch(ours: Ranges, theirs: Ranges, names: Sequence[str], is_one_episode: bool = False) -> Problem | None:
    """What sets our columns apart from theirs, to follow "compared with theirs, ", if anything does.

    One episode may differ from the rest by chance, so it takes more evidence.
    """
    compared = ours.moves & theirs.moves
    enough = max(compared.sum() / 2, min(2, len(names)))
    with np.errstate(divide="ignore", invalid="ignore"):
        size, span = ours.magnitude / theirs.magnitude, ours.span / theirs.span
        # Units scale a column's size, span and steps alike. A joint that is parked in one recording does not.
        is_scaled = compared & _near(span, size, 5) & _near(ours.max_step / theirs.max_step, span, 8)
        for noisy, smooth in ((ours, theirs), (theirs, ours)):  # nor does one that rests at zero
            is_scaled &= ~(smooth.is_smooth & (noisy.max_step > noisy.span / 2) & (noisy.span < smooth.span))
        factors = [each for factor in UNITS if factor > 50 for each in (factor, 1 / factor)]
        is_known = np.any([_near(size, factor, 1.3) & _near(span, factor, 1.3) for factor in factors], axis=0)
    for is_far in (size > MIN_FACTOR, size < 1 / MIN_FACTOR):
        columns = is_scaled & is_far
        if columns.sum() < enough:  # a lone gripper must match a known factor closely
            columns &= is_known & (not is_one_episode)
        if columns.any():
            # A contact's force may be far larger than its noise, and one task's motion ten times another's.
            ratio = float(np.median(size[columns]))
            signs = theirs.is_smooth[columns].mean() > 0.5, _near(np.array(factors), ratio, 1.6).any()
            is_sure = all(signs) if is_one_episode else any(signs)
            return (Conflict if is_sure else Problem)(f"{_named(names, columns)}: {_scale(ratio)}")
    if not is_one_episode and (swapped := _swapped(ours, theirs, compared)).any():
        return Conflict(f"{_named(names, swapped)}: each has the range of another, as if in another order")
    gap = np.maximum(ours.low - theirs.high, theirs.low - ours.high)
    is_apart = compared & (gap > is_one_episode * np.maximum(ours.span, theirs.span))
    if is_apart.sum() >= enough:
        return Problem(f"{_named(names, is_apart)}: no value in common, as if in another order or from another zero")
    return None


def _swapped(ours: Ranges, theirs: Ranges, compared: np.ndarray) -> np.ndarray:
    """The columns that fit each other's places far better than their own, judged by how well the rest fit."""
    swapped, columns = np.zeros_like(compared), np.flatnonzero(compared)
    if len(columns) < 2:
        return swapped
    gaps = sum(np.abs(a[columns, None] - b[columns]) for a, b in ((ours.low, theirs.low), (ours.high, theirs.high)))
    distances = gaps / (ours.span[columns, None] + theirs.span[columns])
    own, nearest = distances.diagonal(), distances.min(1)
    is_moved = own > np.maximum(MIN_DISTANCE, CLOSER * nearest)
    scatter = np.median(np.where(is_moved, nearest, own))
    is_moved &= own > CLOSER * scatter
    # Columns with like ranges may have changed places unseen, so two that take part in the exchange are enough.
    swapped[columns] = is_moved & is_moved[distances.argmin(1)]
    return swapped & (swapped.sum() > max(1, BY_CHANCE * len(columns)))


def _near(first: np.ndarray, second: np.ndarray | float, factor: float) -> np.ndarray:
    return (first <= factor * second) & (second <= factor * first)


def _named(names: Sequence[str], columns: np.ndarray) -> str:
    return listed([names[column] for column in np.flatnonzero(columns).tolist()])


def _scale(ratio: float) -> str:
    factor = max(ratio, 1 / ratio)
    units = next((units for known, units in UNITS.items() if known / 1.6 < factor < known * 1.6), None)
    guess = " instead of ".join(units if ratio > 1 else units[::-1]) if units else "other units"
    return f"about {float(f'{factor:.2g}'):,.0f} times {'larger' if ratio > 1 else 'smaller'}, as if in {guess}"
