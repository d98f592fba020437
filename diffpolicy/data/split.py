"""Splits a dataset by episode, so that no validation frame has a neighbour in training."""

from collections.abc import Sequence

import numpy as np

from diffpolicy.errors import require

SPLIT_SEED = 42  # not the run's seed: runs with different seeds should see the same demonstrations


def split_episodes(
    count: int, chosen: Sequence[int] | int | None, val_fraction: float, max_train_episodes: int | None
) -> tuple[list[int], list[int]]:
    """Training and validation episodes out of `chosen`: a list, the first so many, or all `count`."""
    if isinstance(chosen, int):
        require(0 < chosen <= count, f"data.episodes={chosen}, but the dataset has {count}. Use 1 to {count}.")
        episodes = list(range(chosen))
    else:
        episodes = list(range(count)) if chosen is None else sorted(set(chosen))
    require(episodes, "data.episodes is empty. List episode numbers, or use null for all.")
    for episode in episodes:
        require(0 <= episode < count, f"data.episodes names episode {episode}; the dataset has 0 to {count - 1}.")

    held_out = min(max(1, round(len(episodes) * val_fraction)), len(episodes) - 1) if val_fraction else 0
    validation = _draw(episodes, held_out)
    training = sorted(set(episodes) - set(validation))
    if max_train_episodes is not None and max_train_episodes < len(training):
        training = _draw(training, max_train_episodes)
    return training, validation


def _draw(episodes: Sequence[int], count: int) -> list[int]:
    return sorted(episodes[i] for i in np.random.default_rng(SPLIT_SEED).choice(len(episodes), count, replace=False))
