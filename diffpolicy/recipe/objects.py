"""The colours of objects, which are what lies elsewhere at the start of each episode.

The objects of many tasks are too many for one palette, and a small one merges with whatever has nearly its colour.
Axes: T tasks, E episodes, C candidate colours, U distinct colours, H height, W width.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffpolicy.data.source import EpisodeSource
from diffpolicy.modalities.image import picture

START = 2  # a recording's very first frames may be stale
STARTS, MAX_TASKS = 10, 100  # the former, of each task
RADIUS, GRID = 24, 12  # levels: around an object's colour, and between the candidates
CHANGED = 25  # levels from a pixel's median
CANDIDATES = 1000
MIN_PIXELS = 6
MOVED, LARGE = 0.03, 0.2  # shares of the frame's side: a variation and a size that each halve a candidate's score
MIN_SCORE = 0.15


def object_colours(
    source: EpisodeSource, key: str, tasks: Sequence[Sequence[int]], size: tuple[int, int], most: int
) -> list[list[int]]:
    """Red, green, blue and a radius for each, the most telling first. `tasks` has each one's episodes."""

    def start(episode: int) -> Tensor:
        return picture(source, key, episode, min(START, source.episode_lengths[episode] - 1), size)

    tasks = _spread([episodes for episodes in tasks if len(episodes) > 2], MAX_TASKS)
    starts = [torch.stack([start(episode) for episode in _spread(episodes, STARTS)]) for episodes in tasks]
    changed = [changed_pixels(each) for each in starts]
    if not sum(map(len, changed)):
        return []
    candidates, counts = ((torch.cat(changed) / GRID).round() * GRID).clamp(max=255).unique(dim=0, return_counts=True)
    candidates = candidates[counts.argsort(descending=True, stable=True)[:CANDIDATES]]
    places, scores = zip(*(_places_and_scores(each, candidates) for each in starts), strict=True)
    scores_TC, chosen = torch.stack(scores), list[list[int]]()
    while len(chosen) < most and scores_TC.max() > MIN_SCORE:
        best = scores_TC.where(scores_TC > MIN_SCORE, 0).square().sum(0).argmax()
        chosen.append([*candidates[best].long().tolist(), RADIUS])
        for own, places_EC2 in zip(scores_TC, places, strict=True):
            # Another shade or part of the same object says nothing new.
            moves_along = (places_EC2 - places_EC2[:, best, None]).var(0).sum(1) < places_EC2.var(0).sum(1) / 4
            own.sub_(own[best] * moves_along).clamp_(min=0)
        scores_TC[:, (candidates - candidates[best]).norm(dim=1) < RADIUS] = 0
    return chosen


def changed_pixels(frames_EHW3: Tensor) -> Tensor:
    """(N,3): those that differ from what the frames usually show there."""
    return frames_EHW3[(frames_EHW3 - frames_EHW3.median(0).values).abs().amax(-1) > CHANGED]


def _places_and_scores(frames_EHW3: Tensor, candidates_C3: Tensor) -> tuple[Tensor, Tensor]:
    """The centroids (E,C,2) of the pixels near each colour, and from 0 to 1 how like an object's those are (C,)."""
    count, height, width, _ = frames_EHW3.shape
    codes = (frames_EHW3.flatten(1, 2) / 4).long()  # a real frame has nearly as many colours as pixels
    distinct, numbers = (codes * torch.tensor([4096, 64, 1])).sum(-1).unique(return_inverse=True)
    colours_U3 = 4.0 * torch.stack([distinct // 4096, distinct // 64 % 64, distinct % 64], dim=1) + 1.5
    grid = torch.cartesian_prod(torch.linspace(0, 1, height), torch.linspace(0, 1, width))
    moments = torch.cat([torch.ones(len(grid), 1), grid, grid.square().sum(1, keepdim=True)], dim=1)
    by_colour = torch.stack([torch.zeros(len(distinct), 4).index_add_(0, each, moments) for each in numbers])
    sums_EC4 = (torch.cdist(candidates_C3, colours_U3) < RADIUS).float() @ by_colour
    pixels, means = sums_EC4[..., 0], sums_EC4[..., 1:] / sums_EC4[..., :1].clamp(min=1)
    places, usual = means[..., :2], pixels.median(0).values
    is_seen = (pixels > usual / 3) & (usual >= MIN_PIXELS)
    places = places.where(is_seen[..., None], places.median(0).values)
    extent = (means[..., 2] - means[..., :2].square().sum(-1)).clamp(min=0).sqrt().median(0).values
    variation = places.var(0).sum(1).sqrt()
    return places, variation / (variation + MOVED) * LARGE / (LARGE + extent) * (is_seen.sum(0) / count) ** 2


def _spread(items: Sequence[Any], most: int) -> Sequence[Any]:
    return items[:: max(math.ceil(len(items) / most), 1)]
