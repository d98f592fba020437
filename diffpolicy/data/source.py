"""What every dataset reader provides."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np

from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Problem
from diffpolicy.utils.text import episodes_named

INTACT = "intact"
"""The mask of the episodes that have no `Fault`, nor a short video unless all of those do."""
RATE_NAMES = ("fps", "frame_rate", "control_freq", "control_frequency", "hz")


class TopicRow(NamedTuple):
    topic: str
    type: str
    messages: int
    rate: float | None
    use: str


class EpisodeSource(Protocol):
    """A dataset, read-only and lazy. Episodes are counted from 0, over those whose actions are readable.

    A reader must give `path`, `keys`, `episode_lengths` and `read`. The rest have defaults.
    """

    path: Path
    keys: Mapping[str, KeyInfo]
    episode_lengths: Sequence[int]

    format: str = "custom"
    fps: float | None = None
    simulator: str = ""
    """The `task` that gives rollouts, where the dataset says which simulator recorded it."""
    in_memory: bool = False
    """Whether any episode has no file behind it. Then `path` and `origin` do not identify its frames."""
    problems: Sequence[Problem] = ()
    masks: Mapping[str, list[int]] = MappingProxyType({})
    """Sets of episodes that the dataset defines, such as `train`."""
    columns: Mapping[str, list[str]] = MappingProxyType({})
    """For vectors whose columns have names, one name per number."""
    aliases: Mapping[str, list[tuple[str, slice]]] = MappingProxyType({})
    """For keys that are made from others, the key and the columns of each part."""
    gaps: Mapping[str, Mapping[int, Problem]] = MappingProxyType({})
    """Key -> episode -> why `read` refuses it. A key that no episode has is here, and not in `keys`."""
    spoilt: Mapping[str, Mapping[int, str]] = MappingProxyType({})
    """Key -> episode -> why it should not be learnt from, though it reads. The key "" is the whole episode."""
    refitted: Mapping[str, Mapping[int, int]] = MappingProxyType({})
    """Key -> episode -> the frames that it had before it was padded or trimmed to fit."""
    default_actions: Sequence[str] = ()
    """The action keys, where the format knows better than detection by name."""
    not_observed: Mapping[str, str] = MappingProxyType({})
    """Keys that the format knows to be no observations, each with the reason."""
    topics: Sequence[TopicRow] = ()
    """What the keys were resampled from, if they were."""
    timed_by: Sequence[str] = ()
    """Then, the observations on which its steps depend."""

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        """Frames `start` to `stop` of an episode: (stop - start, *shape). Safe to call from several threads."""

    def label(self, episode: int) -> str:
        """What the dataset itself calls an episode: `17`, `demo_3`."""
        return str(episode)

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        """The files or folders that these frames come from, and a value whose repr says where in them."""
        return [self.path], (key, episode)


class View(EpisodeSource):
    """Another source as it is, with defaults for the members that it lacks. Parts of it can then be changed."""

    def __init__(self, source: EpisodeSource) -> None:
        self.source = source
        self.path, self.keys, self.episode_lengths = source.path, source.keys, source.episode_lengths
        self._converters: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
        for member in EpisodeSource.__annotations__:
            if hasattr(source, member):
                setattr(self, member, getattr(source, member))

    def convert(self, key: str, converter: Callable[[np.ndarray], np.ndarray]) -> None:
        """Pass this key's frames through `converter` as they are read."""
        self._converters[key] = converter

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        values = self.source.read(key, episode, start, stop)
        return self._converters[key](values) if key in self._converters else values

    def label(self, episode: int) -> str:
        return getattr(self.source, "label", super().label)(episode)

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        return getattr(self.source, "origin", super().origin)(key, episode)


def fitting_names(stored: object, keys: Mapping[str, KeyInfo]) -> dict[str, list[str]]:
    """Of the column names that a file gives for its keys, the lists that have one name for each number."""
    return {
        key: list(map(str, names))
        for key, names in (stored.items() if isinstance(stored, dict) else ())
        if key in keys and isinstance(names, list) and len(names) == math.prod(keys[key].shape)
    }


def frame_rate(value: object) -> float | None:
    """A rate from a file's metadata, if it is a plausible one."""
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return float(value) if is_number and 1e-3 < value < 1e6 else None  # type: ignore[arg-type, operator]


def rates_differ(first: float, second: float) -> bool:
    """By more than a recorder's jitter, or than 29.97 does from 30."""
    return not math.isclose(first, second, rel_tol=0.04)


def episode_numbers(source: EpisodeSource) -> list[int]:
    """What `data.episodes` calls each episode: the number in its label, or its position if those repeat."""
    positions = range(len(source.episode_lengths))
    numbers = [int(found[-1]) for e in positions if (found := re.findall(r"[0-9]{1,18}", source.label(e)))]
    return numbers if len(set(numbers)) == len(positions) else list(positions)


def joined_width(source: EpisodeSource, keys: Iterable[str]) -> int:
    """The columns of these keys, flattened and side by side, as actions are."""
    return sum(math.prod(source.keys[key].shape) for key in keys)


def stored_keys(source: EpisodeSource, keys: Iterable[str]) -> list[str]:
    """These keys, and those that any aliases among them are made from."""
    return [name for key in keys for name in (key, *(part for part, _ in source.aliases.get(key, ())))]


def readable(source: EpisodeSource, keys: Iterable[str], episodes: Iterable[int] | None = None) -> list[int]:
    """Those of `episodes`, or of all, in which none of the keys has a gap."""
    gaps = set[int]().union(*(source.gaps.get(key, ()) for key in keys))
    return [e for e in (range(len(source.episode_lengths)) if episodes is None else episodes) if e not in gaps]


def named(source: EpisodeSource, episodes: Iterable[int]) -> str:
    return episodes_named([source.label(episode) for episode in episodes])
