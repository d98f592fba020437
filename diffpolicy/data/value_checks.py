"""Finds vectors that training would take without complaint, and learn the wrong thing from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from diffpolicy.data.origins import lost_in_float32
from diffpolicy.data.problems import Conflict, Problem
from diffpolicy.data.profile import Profile, column_names, profile_actions
from diffpolicy.data.source import EpisodeSource, episode_numbers
from diffpolicy.data.units import Ranges, mismatch
from diffpolicy.robot.detection import correlations
from diffpolicy.utils.text import episodes_named, listed, number

WILD = 1000  # times the usual episode's largest value
AT_REST = 0.01  # beside a column that stays below this, any real value is huge
SURE_PAIR, CLEAR_MARGIN = 0.9, 0.2  # a correlation, and a difference of two

EpisodeRanges = Mapping[int, Ranges]


def check_values(
    source: EpisodeSource, key: str, ranges: EpisodeRanges, datasets: Sequence[tuple[Path, set[int]]]
) -> Iterator[Problem]:
    """`datasets` has the episodes of each one that `source` joins."""
    names = column_names(source, [key])
    parts = [(path, {e: ranges[e] for e in sorted(episodes & ranges.keys())}) for path, episodes in datasets]
    totals = []
    for path, own in (part for part in parts if part[1]):
        odd = _odd_episodes(own, names)
        for episodes, finding in odd:
            numbers = episode_numbers(source)
            yield type(finding)(
                f"'{key}' in {episodes_named([source.label(e) for e in episodes])} is unlike the other episodes: "
                f"{finding}. Repair that, or add {listed([numbers[e] for e in episodes])} to data.exclude."
            )
        unlike = {episode for episodes, _ in odd for episode in episodes}
        total = Ranges.over([each for episode, each in own.items() if episode not in unlike] or list(own.values()))
        totals.append((path, total))
        yield from _lost_in_float32(key, total, names)
    for path, total in totals[1:]:
        if unlike_first := mismatch(total, totals[0][1], names):
            message = f"'{key}' in {path} is unlike that in {totals[0][0]}: {unlike_first}. Convert one of them."
            yield type(unlike_first)(message)


def check_pairing(
    source: EpisodeSource,
    obs_keys: Sequence[str],
    action_keys: Sequence[str],
    datasets: Sequence[tuple[Path, set[int]]],
) -> Iterator[Problem]:
    """Finds columns in another order, however alike their ranges, by the state column that each action drives."""
    (first_path, first), *others = [
        (path, profile_actions(source, obs_keys, action_keys, sorted(episodes)))
        for path, episodes in datasets
        if episodes
    ]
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


def _odd_episodes(ranges: EpisodeRanges, names: Sequence[str]) -> list[tuple[list[int], Problem]]:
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


def _lost_in_float32(key: str, ranges: Ranges, names: Sequence[str]) -> Iterator[Problem]:
    if columns := np.flatnonzero(lost_in_float32(ranges)).tolist():
        yield Conflict(
            f"'{key}' moves by {number(ranges.span[columns[0]])} around {number(ranges.high[columns[0]])} in "
            f"{listed([names[column] for column in columns])}, which is lost in float32. Subtract a fixed origin, "
            "in the dataset and on the robot."
        )
