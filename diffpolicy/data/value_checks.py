"""Finds vectors that training would take without complaint, and learn the wrong thing from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from diffpolicy.data.profile import column_names
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.units import Ranges, mismatch
from diffpolicy.utils.text import episodes_named, listed, number

WILD = 1000  # times the usual episode's largest value
FLOAT32_STEP = float(np.finfo(np.float32).eps)
MIN_LEVELS = 20  # that float32 must tell apart in a column
MIN_REAL_SPAN = 1e-3  # below this, a column that float32 flattens holds a simulator's rounding

EpisodeRanges = Mapping[int, Ranges]


def check_values(
    source: EpisodeSource, key: str, ranges: EpisodeRanges, datasets: Sequence[tuple[Path, set[int]]]
) -> Iterator[str]:
    """`datasets` has the episodes of each one that `source` joins."""
    names = column_names(source, [key])
    parts = [(path, {e: ranges[e] for e in sorted(episodes & ranges.keys())}) for path, episodes in datasets]
    totals = []
    for path, own in (part for part in parts if part[1]):
        odd = _odd_episodes(own, names)
        for kind, (episodes, finding) in odd.items():
            yield (
                f"'{key}' in {episodes_named([source.label(e) for e in episodes])} {kind} the other episodes: "
                f"{finding}. Repair that, or leave one kind out with data.exclude."
            )
        unlike = {episode for episodes, _ in odd.values() for episode in episodes}
        total = Ranges.over([each for episode, each in own.items() if episode not in unlike] or list(own.values()))
        totals.append((path, total))
        yield from _lost_in_float32(key, total, names)
    for path, total in totals[1:]:
        if finding := mismatch(total, totals[0][1], names):
            yield f"'{key}' in {path} is unlike that in {totals[0][0]}: {finding}. Convert one of them."


def _odd_episodes(ranges: EpisodeRanges, names: Sequence[str]) -> dict[str, tuple[list[int], str]]:
    """For each way of being odd, the episodes and the first one's finding."""
    every = Ranges(*np.stack(list(ranges.values()), axis=1))
    # Column by column, the episode of middling size. If half are in other units, that is still one of the two.
    middle = every.magnitude.argsort(0)[(len(ranges) - 1) // 2][None]
    usual = Ranges(*(np.take_along_axis(part, middle, 0)[0] for part in every))
    found: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for episode, own in ranges.items():
        wild = usual.moves & (own.magnitude > WILD * usual.magnitude) & (own.max_step > own.magnitude / 2)
        wild &= usual.max_step < usual.span / 2  # not noise or a switch, beside which any real value is huge
        if finding := mismatch(own, usual, names, is_one_episode=True):
            found["is unlike"].append((episode, finding))
        elif wild.any():
            column = int(wild.argmax())
            finding = f"{names[column]} leaps to {number(own.magnitude[column])}, beside which the rest is scaled to 0"
            found["is far outside"].append((episode, finding))
    # Where most episodes differ from the usual one, there is no usual one.
    return {kind: ([e for e, _ in odd], odd[0][1]) for kind, odd in found.items() if len(odd) <= len(ranges) / 2}


def _lost_in_float32(key: str, ranges: Ranges, names: Sequence[str]) -> Iterator[str]:
    is_lost = (ranges.span > MIN_REAL_SPAN) & (ranges.span < MIN_LEVELS * FLOAT32_STEP * ranges.magnitude / 2)
    if columns := np.flatnonzero(is_lost).tolist():
        yield (
            f"'{key}' moves by {number(ranges.span[columns[0]])} around {number(ranges.high[columns[0]])} in "
            f"{listed([names[column] for column in columns])}, which is lost in float32. Subtract a fixed origin, "
            "in the dataset and on the robot."
        )
