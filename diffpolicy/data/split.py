"""Splits a dataset by episode, so that no validation frame has a neighbour in training."""

from collections.abc import Mapping, Sequence

import numpy as np

from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.tasks import Tasks, by_task
from diffpolicy.registry import AUTO
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import require
from diffpolicy.utils.text import episodes_named, listed

SPLIT_SEED = 42  # not the run's seed: runs with different seeds should see the same demonstrations
MIN_TASK_EPISODES = 4  # a task with fewer cannot spare one
VALIDATION_MASKS = ("valid", "val", "validation")


def choose_episodes(numbers: Sequence[int], chosen: Sequence[int] | int | None) -> list[int]:
    """The positions in `numbers` that `data.episodes` asks for."""
    count = len(numbers)
    if chosen is None:
        return list(range(count))
    if isinstance(chosen, int):
        require(0 < chosen <= count, f"data.episodes={chosen}, but the dataset has {count}. Use 1 to {count}.")
        return list(range(chosen))
    require(chosen, "data.episodes is empty. List episode numbers, or use null for all.")
    return positions_of(numbers, chosen, "data.episodes")


def positions_of(numbers: Sequence[int], wanted: Sequence[int], setting: str) -> list[int]:
    positions, low, high = {number: position for position, number in enumerate(numbers)}, min(numbers), max(numbers)
    has = f"{low} to {high}" if high - low + 1 == len(numbers) else listed(numbers)
    for episode in wanted:
        require(episode in positions, f"{setting} names episode {episode}; the dataset has {has}.")
    return sorted({positions[episode] for episode in wanted})


def hold_out(episodes: Sequence[int], val_fraction: float) -> tuple[list[int], list[int]]:
    """`auto` is an eighth of a small dataset, and the square root of a large one."""
    count = len(episodes)
    wanted = min(count / 8, count**0.5) if val_fraction == AUTO else count * val_fraction
    validation = _sample(episodes, min(max(1, round(wanted)), count - 1)) if val_fraction and episodes else []
    return sorted(set(episodes) - set(validation)), validation


def hold_out_by_task(episodes: Sequence[int], val_fraction: float, tasks: Tasks) -> list[int]:
    """The same share of each task, and at least one episode. Tasks with very few count as one."""
    groups = by_task(tasks, episodes).values()
    large = [own for own in groups if len(own) >= MIN_TASK_EPISODES]
    rest = sorted(set(episodes).difference(*large))
    _, drawn = hold_out(episodes, val_fraction)
    if len(groups) < 2 or not large:
        return drawn
    parts = [*large, rest] if len(rest) >= MIN_TASK_EPISODES else large
    return sorted(episode for own in parts for episode in hold_out(own, len(drawn) / len(episodes))[1])


def hold_out_duplicates(
    source: EpisodeSource, training: list[int], held_out: list[int], fingerprints: Mapping[int, str], may_move: bool
) -> tuple[list[int], list[int]]:
    """The training and held-out episodes, with no recording on both sides if that can be helped."""
    known = {fingerprints[episode] for episode in held_out}
    if not (copies := [episode for episode in training if fingerprints[episode] in known]):
        return training, held_out
    found = (
        f"The actions and vectors of a held-out episode recur in {episodes_named([source.label(e) for e in copies])}"
    )
    if len(copies) == len(training):
        log.info(f"Repeats   {found}: all that it trains on, so validation shows only how well it fits")
        return training, held_out
    if not may_move:
        log.warning(f"{found}, so the validation error is optimistic.")
        return training, held_out
    log.warning(f"{found}. Each such copy is held out too.")
    return sorted(set(training) - set(copies)), sorted([*held_out, *copies])


def subsample(episodes: Sequence[int], count: int | None) -> list[int]:
    return _sample(episodes, count) if count is not None and count < len(episodes) else list(episodes)


def predefined_split(masks: Mapping[str, Sequence[int]]) -> tuple[str, str] | None:
    """The names of the training and validation masks, if the dataset comes split."""
    for name in VALIDATION_MASKS:
        if masks.get(name) and set(masks.get("train", ())) - set(masks[name]):
            return "train", name
    return None


def _sample(episodes: Sequence[int], count: int) -> list[int]:
    return sorted(episodes[i] for i in np.random.default_rng(SPLIT_SEED).choice(len(episodes), count, replace=False))
