"""Which episodes are trained on, how often each is drawn, and which are held out.

The split is by episode, so that no validation frame has a neighbour in training.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffpolicy.config.settings import DataSettings
from diffpolicy.data.limits import MAX_REPEATED_WINDOWS
from diffpolicy.data.source import EpisodeSource, named
from diffpolicy.registry import AUTO
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import require, suggest
from diffpolicy.utils.text import listed

SPLIT_SEED = 42  # not the run's seed: runs with different seeds should see the same demonstrations
MIN_TASK_EPISODES = 4  # a task with fewer need not spare one
MAX_SMALL_TASKS = 20  # where there are more, the sentences describe episodes, and a policy can do without some
EVERY_EPISODE = "all"
VALIDATION_MASKS = ("valid", "val", "validation")

MAX_REPEATS = 10  # or one episode with a misspelt instruction would be drawn as often as a whole task

Tasks = Mapping[int, str]
"""Each episode's instruction at its first frame. Empty if none is observed."""
Sides = Mapping[int, bool]
"""For the episodes that an earlier run had, whether it held them out. They stay on that side."""


class Part(NamedTuple):
    """One dataset's episodes in the run, numbered over all datasets. Without `validation`, that is to be drawn."""

    path: Path
    training: set[int]
    validation: set[int] | None

    @property
    def episodes(self) -> set[int]:
        return self.training | (self.validation or set())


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


def apply_masks(data: DataSettings, sources: Sequence[EpisodeSource], chosen: set[int]) -> list[Part]:
    """Each dataset's part of the `chosen` episodes, by the masks that the settings name, or else by its own split."""
    known = [EVERY_EPISODE, *(name for source in sources for name in source.masks)]
    for setting, name in (("train_mask", data.train_mask), ("val_mask", data.val_mask)):
        require(name in (None, *known), f"data.{setting}={name} is no mask of this data. {suggest(str(name), known)}")
    parts, first = [], 0
    for source in sources:
        train, val, every = data.train_mask, data.val_mask, range(len(source.episode_lengths))
        masks: dict[str | None, set[int]] = {name: set(own) for name, own in source.masks.items()}
        own = [name for name in VALIDATION_MASKS if masks.get(name) and masks.get("train", set()) - masks[name]]
        if own and data.val_fraction and (train, val, data.episodes) == (None, None, None):
            train, val = "train", own[0]
            log.info(f"Split     by the masks train and {val}; data.train_mask={EVERY_EPISODE} draws one instead")
            if neither := sorted(set(every) - masks[train] - masks[val]):
                log.warning(f"Leaving out {named(source, neither)}, which neither mask has.")
        training, validation = {first + e for e in masks.get(train, every)} & chosen, None
        if val in (*masks, EVERY_EPISODE):
            validation = {first + e for e in masks.get(val, every)} & chosen
            if train in masks and (both := training & validation):
                log.warning(f"{len(both)} episodes are in both {train} and {val}. They are only validated on.")
            training -= validation
        parts.append(Part(source.path, training, validation))
        first += len(every)
    return parts


def divide(
    data: DataSettings, parts: Sequence[Part], usable: set[int], numbers: Sequence[int], tasks: Tasks, sides: Sides
) -> tuple[list[int], list[int]]:
    """The `usable` episodes to train on, and those to hold out. Each dataset is split on its own."""
    if data.val_episodes is None:
        held_out = [episode for part in parts for episode in _held_out(part, usable, data.val_fraction, tasks, sides)]
    else:
        held_out = positions_of(numbers, data.val_episodes, "data.val_episodes")
    training = sorted(usable.difference(held_out) & {episode for part in parts for episode in part.training})
    require(training, "No episode is left to train on. Check data.train_mask, data.val_mask and data.episodes.")
    return training, sorted(usable.intersection(held_out))


def _held_out(part: Part, usable: set[int], val_fraction: float, tasks: Tasks, sides: Sides) -> set[int]:
    """Its mask, or else the same share of each task, but not all of one."""
    if part.validation is not None:
        return part.validation
    episodes = sorted((part.training & usable) - sides.keys())
    groups, (_, drawn) = _by_task(tasks, episodes).values(), hold_out(episodes, val_fraction)
    if len(groups) > 1:
        share, small = len(drawn) / len(episodes), [own for own in groups if len(own) < MIN_TASK_EPISODES]
        drawn = [episode for own in groups if len(own) >= MIN_TASK_EPISODES for episode in hold_out(own, share)[1]]
        kept = 1 if len(small) <= MAX_SMALL_TASKS else 0
        spare = sorted(episode for own in small for episode in own[kept:])  # the small tasks count as one
        drawn += _sample(spare, min(len(spare), round(share * sum(map(len, small)))))
    return {*drawn, *filter(sides.get, part.training)}


def hold_out(episodes: Sequence[int], val_fraction: float) -> tuple[list[int], list[int]]:
    """`auto` is an eighth of a small dataset, and the square root of a large one."""
    count = len(episodes)
    wanted = min(count / 8, count**0.5) if val_fraction == AUTO else count * val_fraction
    validation = _sample(episodes, min(max(1, round(wanted)), count - 1)) if val_fraction and episodes else []
    return sorted(set(episodes) - set(validation)), validation


def hold_out_duplicates(
    source: EpisodeSource, training: list[int], held_out: list[int], fingerprints: Mapping[int, str], may_move: bool
) -> tuple[list[int], list[int]]:
    """The training and held-out episodes, with no recording on both sides if that can be helped."""
    known = {fingerprints[episode] for episode in held_out}
    if not (copies := [episode for episode in training if fingerprints[episode] in known]):
        return training, held_out
    found = f"The actions and vectors of a held-out episode recur in {named(source, copies)}"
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


def dataset_weights(
    source: EpisodeSource, parts: Sequence[Part], training: Sequence[int], weights: Sequence[float]
) -> list[float]:
    """Gives each dataset its weight's share of the frames drawn. The mean over frames is 1."""
    total = sum(source.episode_lengths[episode] for episode in training)
    episode_weights: dict[int, float] = {}
    for part, weight in zip(parts, weights, strict=True):
        episodes = part.training.intersection(training)
        require(episodes, f"data.weights gives a share to {part.path}, but none of it is trained on. Drop it.")
        frames = sum(source.episode_lengths[episode] for episode in episodes)
        episode_weights |= dict.fromkeys(episodes, weight / sum(weights) * total / frames)
        log.info(f"Draws     {weight / sum(weights):.0%} from {part.path} ({frames / total:.0%} of the frames)")
    return [episode_weights[episode] for episode in training]


def _sample(episodes: Sequence[int], count: int) -> list[int]:
    return sorted(episodes[i] for i in np.random.default_rng(SPLIT_SEED).choice(len(episodes), count, replace=False))


def task_weights(source: EpisodeSource, tasks: Tasks, episodes: Sequence[int]) -> list[float] | None:
    """For each episode, the weight that gives every task the same share of the samples. None for a single task."""
    groups = _by_task(tasks, episodes)
    if len(groups) < 2:
        return None
    log.info(f"Tasks     {len(groups)}, drawn equally often: {listed([repr(task) for task in groups])}")
    frames = {task: sum(source.episode_lengths[episode] for episode in own) for task, own in groups.items()}
    most, largest = min(MAX_REPEATS, max(1, MAX_REPEATED_WINDOWS // sum(frames.values()))), max(frames.values())
    return [min(largest / frames[tasks[episode]], most) for episode in episodes]


def _by_task(tasks: Tasks, episodes: Iterable[int]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[tasks.get(episode, "")].append(episode)
    return groups
