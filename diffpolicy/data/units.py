"""Finds vectors that are in other units or another order than the rest, which training would take without complaint."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from diffpolicy.data.problems import Conflict, Problem
from diffpolicy.data.profile import Profile, column_names, profile_actions
from diffpolicy.data.source import EpisodeSource, episode_numbers, named
from diffpolicy.robot.detection import correlations
from diffpolicy.utils.text import listed, number

FLOAT32_STEP = float(np.finfo(np.float32).eps)
MIN_LEVELS = 500  # that float32 must tell apart in a column
MIN_REAL_STEP = 1e-3  # less is a simulator's rounding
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

WILD = 1000  # times the usual episode's largest value
AT_REST = 0.01  # beside a column that stays below this, any real value is huge
SURE_PAIR, CLEAR_MARGIN = 0.9, 0.2  # a correlation, and a difference of two

Datasets = Sequence[tuple[Path, set[int]]]
"""The episodes of each dataset that a source joins."""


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
    def lost_in_float32(self) -> np.ndarray:
        step = FLOAT32_STEP * self.magnitude
        return (np.minimum(step, self.span) > MIN_REAL_STEP) & (self.span < MIN_LEVELS * step)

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
            return (Conflict if is_sure else Problem)(f"{_column_list(names, columns)}: {_scale(ratio)}")
    if not is_one_episode and (swapped := _swapped(ours, theirs, compared)).any():
        return Conflict(f"{_column_list(names, swapped)}: each has the range of another, as if in another order")
    gap = np.maximum(ours.low - theirs.high, theirs.low - ours.high)
    is_apart = compared & (gap > is_one_episode * np.maximum(ours.span, theirs.span))
    if is_apart.sum() >= enough:
        return Problem(
            f"{_column_list(names, is_apart)}: no value in common, as if in another order or from another zero"
        )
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


def _column_list(names: Sequence[str], columns: np.ndarray) -> str:
    return listed([names[column] for column in np.flatnonzero(columns).tolist()])


def _scale(ratio: float) -> str:
    factor = max(ratio, 1 / ratio)
    units = next((units for known, units in UNITS.items() if known / 1.6 < factor < known * 1.6), None)
    guess = " instead of ".join(units if ratio > 1 else units[::-1]) if units else "other units"
    return f"about {float(f'{factor:.2g}'):,.0f} times {'larger' if ratio > 1 else 'smaller'}, as if in {guess}"


def check_values(
    source: EpisodeSource, key: str, ranges: Mapping[int, Ranges], datasets: Datasets
) -> Iterator[Problem]:
    """Compares a key's `ranges` between the episodes of each dataset, and between the datasets."""
    names, totals = column_names(source, [key]), []
    for path, episodes in datasets:
        if not (own := {episode: ranges[episode] for episode in sorted(episodes & ranges.keys())}):
            continue
        usual = set(own)
        for odd, finding in _odd_episodes(own, names):
            numbers, usual = episode_numbers(source), usual.difference(odd)
            yield type(finding)(
                f"'{key}' in {named(source, odd)} is unlike the other episodes: {finding}. Repair that, or add "
                f"{listed([numbers[episode] for episode in odd])} to data.exclude."
            )
        totals.append((path, total := Ranges.over([own[episode] for episode in usual or own])))
        if (lost := total.lost_in_float32).any():
            yield Conflict(
                f"'{key}' moves by {number(total.span[lost][0])} around {number(total.high[lost][0])} in "
                f"{_column_list(names, lost)}, which is lost in float32. Subtract a fixed origin, "
                "in the dataset and on the robot."
            )
    for path, total in totals[1:]:
        if unlike_first := mismatch(total, totals[0][1], names):
            message = f"'{key}' in {path} is unlike that in {totals[0][0]}: {unlike_first}. Convert one of them."
            yield type(unlike_first)(message)


def check_pairing(
    source: EpisodeSource, obs_keys: Sequence[str], action_keys: Sequence[str], datasets: Datasets
) -> Iterator[Problem]:
    """Finds columns in another order, however alike their ranges, by the state column that each action drives."""
    profiles = [(path, profile_actions(source, obs_keys, action_keys, sorted(own))) for path, own in datasets]
    (first_path, first), *others = profiles
    for path, other in others:
        moved = [
            f"{ours.name} drives {other.state_names[other.driven()[n]]} and not {first.state_names[first.driven()[n]]}"
            for n, (ours, theirs) in enumerate(zip(other.robot.columns, first.robot.columns, strict=True))
            if min(ours.correlation, theirs.correlation) > SURE_PAIR and ours.state != theirs.state
            if _follows_worse(other, n, first.driven()[n])
        ]
        if len(moved) > 1:
            yield Conflict(
                f"The columns of {path} seem to be in another order than those of {first_path}: {listed(moved)}. "
                "Store both in one order, or name the columns."
            )


def _follows_worse(profile: Profile, action: int, state: int) -> bool:
    """Than the state column that was found for it. Two that move together may be paired either way."""
    states, actions = map(np.concatenate, zip(*profile.trajectories, strict=True))
    expected, found = np.abs(correlations(actions[:, [action]], states[:, [state, profile.driven()[action]]]))[0]
    return bool(expected < found - CLEAR_MARGIN)


def _odd_episodes(ranges: Mapping[int, Ranges], names: Sequence[str]) -> list[tuple[list[int], Problem]]:
    """For each way of being odd, the episodes and the first one's finding."""
    every = Ranges(*np.stack(list(ranges.values()), axis=1))
    # Column by column, the episode of middling size. If half are in other units, that is still one of the two.
    middle = every.magnitude.argsort(0)[(len(ranges) - 1) // 2][None]
    usual = Ranges(*(np.take_along_axis(part, middle, 0)[0] for part in every))
    found: dict[object, list[tuple[int, Problem]]] = defaultdict(list)
    for episode, own in ranges.items():
        wild = usual.moves & (own.magnitude > WILD * usual.magnitude.clip(AT_REST)) & (own.max_step > own.magnitude / 2)
        wild &= usual.max_step < usual.span / 2  # not noise or a switch, beside which any real value is huge
        if finding := mismatch(own, usual, names, is_one_episode=True):
            found[type(finding)].append((episode, finding))
        elif wild.any():
            column = int(wild.argmax())
            leap = f"{names[column]} leaps to {number(own.magnitude[column])}, beside which the rest is scaled to 0"
            found["wild"].append((episode, Conflict(leap)))
    if apart := {episode for episode, _ in found[Problem]}:  # short episodes of several tasks have little in common
        rest = Ranges.over([own for episode, own in ranges.items() if episode not in apart] or [usual])
        found[Problem] = [
            each for each in found[Problem] if mismatch(ranges[each[0]], rest, names, is_one_episode=True)
        ]
    # Where most episodes differ from the usual one, there is no usual one.
    return [([e for e, _ in odd], odd[0][1]) for odd in found.values() if 0 < len(odd) <= len(ranges) / 2]
