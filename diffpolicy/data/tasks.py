"""Several tasks in one dataset. An episode's task is the instruction at its first frame."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from diffpolicy.data.columns import TEXT
from diffpolicy.data.limits import MAX_REPEATED_WINDOWS
from diffpolicy.data.source import EpisodeSource, View
from diffpolicy.utils.console import log
from diffpolicy.utils.text import listed

TASK = "task"
MAX_REPEATS = 10  # or one episode with a misspelt instruction would be drawn as often as a whole task

Tasks = Mapping[int, str]
"""Each episode's instruction."""


class NamedSource(View):
    """Gives every episode one instruction."""

    def __init__(self, source: EpisodeSource, instruction: str) -> None:
        super().__init__(source)
        self.keys = {**source.keys, TASK: TEXT}
        self._instruction = instruction

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        return np.full(stop - start, self._instruction) if key == TASK else super().read(key, episode, start, stop)


def instruction_from_name(path: str | Path) -> str:
    """`tasks/open_the_drawer.zarr` -> "open the drawer"."""
    return re.sub(r"[_-]+", " ", re.sub(r"(\.[a-z]\w*)+$", "", Path(path).absolute().name))


def find_tasks(source: EpisodeSource, obs_keys: Sequence[str], episodes: Iterable[int]) -> Tasks:
    """Empty if no instruction is observed."""
    keys = [key for key in obs_keys if source.keys[key].kind == "text"]
    return {episode: str(source.read(keys[0], episode, 0, 1)[0]) for episode in episodes} if keys else {}


def by_task(tasks: Tasks, episodes: Iterable[int]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[tasks.get(episode, "")].append(episode)
    return groups


def balancing_weights(source: EpisodeSource, tasks: Tasks, episodes: Sequence[int]) -> list[float] | None:
    """For each episode, the weight that gives every task the same share of the samples. None for a single task."""
    groups = by_task(tasks, episodes)
    if len(groups) < 2:
        return None
    log.info(f"Tasks     {len(groups)}, drawn equally often: {listed([repr(task) for task in groups])}")
    frames = {task: sum(source.episode_lengths[episode] for episode in own) for task, own in groups.items()}
    most = min(MAX_REPEATS, max(1, MAX_REPEATED_WINDOWS // sum(frames.values())))
    largest = max(frames.values())
    return [min(largest / frames[tasks[episode]], most) for episode in episodes]
