"""Pairs each training window with like moments of other episodes, for mixup (Zhang et al., 2018).

A few dozen demonstrations leave wide gaps, and each has habits of its own that a network would memorise. Between two
that are in like states and go on to do like things, the average is a fair demonstration too. Between two ways round an
obstacle it is not, so only near neighbours are mixed. Axes: N windows, K neighbours, F features.
"""

from collections.abc import Collection, Iterator
from itertools import accumulate

import torch
from torch import Tensor

from diffpolicy.data.windows import Batch, Windows
from diffpolicy.utils.console import progress

MAX_NEIGHBOURS, EPISODES_PER_NEIGHBOUR = 6, 8  # so a way that an eighth of the episodes take is mixed only with itself
MAX_DISTANCE = 2.0  # times the median
MIN_SPREAD = 0.5  # of the median column's, or a parked joint's jitter would choose the neighbours
COMPARED_WAYPOINTS = 6
ROWS_AT_ONCE = 2048
WINDOWS_AT_ONCE = 32_000  # neighbours are sought among so many, which keeps the time in proportion to the data


def find_neighbours(windows: Windows, text_keys: Collection[str] = ()) -> Tensor:
    """(N,K): each window's best matches with its instruction, one an episode. It fills in for any that are far."""
    episodes = windows.episode_numbers()
    groups = [
        (own[indices], counts)
        for own in windows.by_instruction(text_keys)
        for indices, counts in _groups(episodes[own].unique_consecutive(return_counts=True)[1].tolist())
    ]
    found = torch.arange(len(windows))[:, None].repeat(1, MAX_NEIGHBOURS)
    unused = [key for key, each in windows.observed.items() if each.group != "vectors" or key in text_keys]
    with progress("Matching episodes", len(groups)) as advance:
        for indices, counts in groups:
            if wanted := min(MAX_NEIGHBOURS, len(counts) // EPISODES_PER_NEIGHBOUR):
                matches = nearest(compared_features(windows.batch(indices, without=unused)), counts, wanted)
                found[indices] = indices[matches[:, torch.arange(MAX_NEIGHBOURS) % wanted]]
            advance()
    return found


def with_neighbours(indices: Tensor, neighbours: Tensor, generator: torch.Generator) -> Tensor:
    """(B,) -> (2B,): each window, and then one of its neighbours."""
    chosen = neighbours[indices, torch.randint(neighbours.shape[1], indices.shape, generator=generator)]
    return torch.stack([indices, chosen], dim=1).flatten()


def _groups(counts: list[int]) -> Iterator[tuple[Tensor, list[int]]]:
    """Runs of whole episodes, of about equal size: their windows' numbers, and how many each episode has."""
    starts = torch.tensor([0, *accumulate(counts)])
    group_of = starts[:-1] * -(-starts[-1] // WINDOWS_AT_ONCE) // starts[-1]
    for episodes in torch.arange(len(counts)).split(group_of.unique_consecutive(return_counts=True)[1].tolist()):
        if own := [counts[n] for n in episodes if counts[n]]:
            yield torch.arange(sum(own)) + starts[episodes[0]], own


def compared_features(batch: Batch) -> Tensor:
    """(N,F), in which the newest vectors count as much as the plan."""
    parts = [batch.actions[:, :: max(1, batch.actions.shape[1] // COMPARED_WAYPOINTS)]]
    if batch.vectors:
        parts.append(torch.cat([values[:, -1].reshape(len(values), 1, -1) for values in batch.vectors.values()], 2))
    return torch.cat([_standardised(each) for each in parts], dim=1)


def _standardised(values: Tensor) -> Tensor:
    """(N,T,C) -> (N,TC), of about unit length."""
    spread, mean = torch.std_mean(values.flatten(0, 1), dim=0, correction=0)
    spread = spread.clamp(min=MIN_SPREAD * spread.median()).where(spread > 0, 1.0)
    return ((values - mean) / spread).flatten(1) / values[0].numel() ** 0.5


def nearest(features: Tensor, counts: list[int], wanted: int) -> Tensor:
    """(N, `wanted`): each window's best match in so many other episodes, or itself where that is far."""
    distances, matches, squares = [], [], features.square().sum(1)
    for start, episode in zip(accumulate([0, *counts]), features.split(counts), strict=False):
        # Not cdist, which would take the root of every pair's distance, and in memory that no cache holds.
        own = squares[start : start + len(episode)]
        found = [own.addmm(part, episode.T, alpha=-2).min(dim=1) for part in features.split(ROWS_AT_ONCE)]
        least, match = map(torch.cat, zip(*found, strict=True))
        distance = (least + squares).clamp(min=0).sqrt()
        distance[start : start + len(episode)] = torch.inf
        distances.append(distance)
        matches.append(match + start)
    distance, best = torch.stack(distances, dim=1).topk(wanted, largest=False)
    is_near = distance <= MAX_DISTANCE * distance.median()
    return torch.stack(matches, dim=1).gather(1, best).where(is_near, torch.arange(len(features))[:, None])
