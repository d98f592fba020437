"""What every dataset reader provides."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Protocol

import numpy as np

LARGEST_VECTOR = 1024
COLOUR_CHANNELS = (3, 4)
POINT_CHANNELS = range(3, 10)
FEWEST_POINTS = 64


@dataclass(frozen=True)
class KeyInfo:
    """One frame of one key, as it is stored."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] <= 4 < self.shape[-1]

    @property
    def image_shape(self) -> tuple[int, ...]:
        """(H,W,C), whichever way round it is stored, and with or without a channel axis."""
        if len(self.shape) == 2:
            return (*self.shape, 1)
        return (*self.shape[1:], self.shape[0]) if self.channels_first else self.shape

    @property
    def kind(self) -> str:
        """`vector`, `image`, `depth`, `point_cloud`, `text`, or `other` for what no encoder reads."""
        if self.dtype.kind in "UT" and not self.shape:
            return "text"
        if self.dtype.kind not in "biuf":
            return "other"
        channels = self.image_shape[-1] if len(self.shape) in (2, 3) and min(self.image_shape[:2]) > 4 else None
        if channels in COLOUR_CHANNELS:
            return "image"
        if channels == 1 and self.dtype == np.uint8:  # without its channel axis, it may as well be a mask
            return "image" if len(self.shape) == 3 else "other"
        if math.prod(self.shape) <= LARGEST_VECTOR:
            return "vector" if math.prod(self.shape) else "other"
        if len(self.shape) == 2 and self.shape[0] >= FEWEST_POINTS and self.shape[1] in POINT_CHANNELS:
            return "point_cloud" if self.dtype.kind == "f" else "other"
        return "depth" if channels == 1 and self.dtype.kind != "b" else "other"


TEXT = KeyInfo((), np.dtype(str))
INTACT = "intact"
"""The mask of the episodes that have no `Fault`."""


class Fault(str):
    """The reason for a gap that casts doubt on the recording, such as a short video. It stops a run that uses it."""


class EpisodeSource(Protocol):
    """A dataset, read-only and lazy. Episodes are counted from 0, over those whose actions are readable.

    A reader must give `path`, `keys`, `episode_lengths` and `read`. A subclass inherits defaults for the rest,
    and `View` lends them to any other object.
    """

    path: Path
    keys: Mapping[str, KeyInfo]
    episode_lengths: Sequence[int]

    format: str = "custom"
    fps: float | None = None
    problems: Sequence[str] = ()
    """Each names what is missing or wrong, and the way to go on."""
    masks: Mapping[str, list[int]] = MappingProxyType({})
    """Sets of episodes that the dataset defines, such as `train`."""
    columns: Mapping[str, list[str]] = MappingProxyType({})
    """For vectors whose columns have names, one name per number."""
    gaps: Mapping[str, Mapping[int, str]] = MappingProxyType({})
    """Key -> episode -> why `read` refuses it. A key that no episode has is here, and not in `keys`."""
    default_actions: Sequence[str] = ()
    """The action keys, where the format knows better than detection by name."""
    not_observed: Mapping[str, str] = MappingProxyType({})
    """Keys that the format knows to be no observations, each with the reason."""

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        """Frames `start` to `stop` of an episode: (stop - start, *shape). Safe to call from several threads."""

    def label(self, episode: int) -> str:
        """What the dataset itself calls an episode: `17`, `demo_3`."""
        return str(episode)

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        """The files or folders that these frames come from, and a value whose repr says where in them."""
        return [self.path], (key, episode)


class View(EpisodeSource):
    """Another source as it is, with defaults for the members that it lacks. Subclasses change parts of it."""

    def __init__(self, source: EpisodeSource) -> None:
        self.source = source
        self.path, self.keys, self.episode_lengths = source.path, source.keys, source.episode_lengths
        for member in EpisodeSource.__annotations__:
            if hasattr(source, member):
                setattr(self, member, getattr(source, member))

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        return self.source.read(key, episode, start, stop)

    def label(self, episode: int) -> str:
        return getattr(self.source, "label", super().label)(episode)

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        return getattr(self.source, "origin", super().origin)(key, episode)


def frame_rate(value: object) -> float | None:
    """A rate from a file's metadata, if it is a believable one."""
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return float(value) if is_number and 1e-3 < value < 1e6 else None  # type: ignore[arg-type, operator]


def episode_numbers(source: EpisodeSource) -> list[int]:
    """What `data.episodes` calls each episode: the number in its label, or its position if those repeat."""
    positions = range(len(source.episode_lengths))
    numbers = [int(found[-1]) for e in positions if (found := re.findall(r"[0-9]{1,18}", source.label(e)))]
    return numbers if len(set(numbers)) == len(positions) else list(positions)


def joined_width(source: EpisodeSource, keys: Iterable[str]) -> int:
    """The columns of these keys, flattened and side by side, as actions are."""
    return sum(math.prod(source.keys[key].shape) for key in keys)
