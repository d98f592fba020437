"""Keeps the motion of columns that are far from zero, which float32 would lose, by measuring them from an origin."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from diffpolicy.data.source import EpisodeSource, View, joined_width
from diffpolicy.data.units import Ranges
from diffpolicy_client.protocol import ACTION

FLOAT32_STEP = float(np.finfo(np.float32).eps)
MIN_LEVELS = 500  # that float32 must tell apart in a column
MIN_REAL_STEP = 1e-3  # less is a simulator's rounding

Origins = Mapping[str, Sequence[float]]
"""For an observed key, or for `action`, which is all action keys: a number for each column."""


class ShiftedSource(View):
    def __init__(self, source: EpisodeSource, origins: Origins, action_keys: Sequence[str]) -> None:
        super().__init__(source)
        found = {key: np.array(origin) for key, origin in origins.items() if key in source.keys and key != ACTION}
        if ACTION in origins:
            ends = np.cumsum([joined_width(source, [key]) for key in action_keys])
            found |= dict(zip(action_keys, np.split(np.array(origins[ACTION]), ends[:-1]), strict=True))
        # A key of another width is refused later, with the cause.
        self._origins = {key: origin for key, origin in found.items() if origin.size == joined_width(source, [key])}
        self.keys = {
            key: replace(info, dtype=np.dtype(float)) if key in self._origins else info
            for key, info in source.keys.items()
        }

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        values = self.source.read(key, episode, start, stop)
        return values - self._origins[key].reshape(values.shape[1:]) if key in self._origins else values


def lost_in_float32(ranges: Ranges) -> np.ndarray:
    step = FLOAT32_STEP * ranges.magnitude
    return (np.minimum(step, ranges.span) > MIN_REAL_STEP) & (ranges.span < MIN_LEVELS * step)


def choose_origins(ranges: Mapping[str, Mapping[int, Ranges]], action_keys: Sequence[str]) -> dict[str, list[float]]:
    """From each key's ranges by episode. A target gets the same origin as its state, so that they still compare."""
    totals = {key: Ranges.over(list(own.values())) for key, own in ranges.items() if own}
    if set(action_keys) <= totals.keys():
        totals[ACTION] = Ranges(*np.hstack([totals.pop(key) for key in action_keys]))
    origins, chosen = {}, list[float]()
    for key, total in totals.items():
        origin = np.zeros(len(total.low))
        for column in np.flatnonzero(lost_in_float32(total)):
            middle = float(np.round((total.low[column] + total.high[column]) / 2))
            origin[column] = next((each for each in chosen if abs(each - middle) <= total.span[column] + 1), middle)
            chosen.append(origin[column])
        if origin.any():
            origins[key] = origin.tolist()
    return origins
