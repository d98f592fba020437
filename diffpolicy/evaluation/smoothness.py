"""How smooth actions are, and how smoothly chunks join."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diffpolicy.evaluation.rollout import Episode


class Jumps(NamedTuple):
    """Mean distances between consecutive actions, in their own units. None where there is no such pair."""

    at_boundaries: float | None
    within_chunks: float | None


def jumps(episodes: Sequence[Episode]) -> Jumps:
    across: list[float] = []
    within: list[float] = []
    for episode in episodes:
        if len(episode.actions) > 1:
            distances = np.linalg.norm(np.diff(episode.actions, axis=0), axis=1)
            is_boundary = np.isin(np.arange(1, len(episode.actions)), episode.chunk_starts)
            across += distances[is_boundary].tolist()
            within += distances[~is_boundary].tolist()
    return Jumps(*(float(np.mean(values)) if values else None for values in (across, within)))


def roughness(episodes: Sequence[Episode]) -> float:
    """The mean absolute second difference of the actions, in their own units."""
    bends = [np.abs(np.diff(episode.actions, 2, axis=0)) for episode in episodes if len(episode.actions) > 2]
    return float(np.concatenate(bends).mean()) if bends else 0.0
