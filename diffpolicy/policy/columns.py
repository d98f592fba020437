"""What a policy remembers of its training data's vectors: their columns' names and ranges, and their aliases."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, model_validator

from diffpolicy.config.design import PolicyDesign, Settings, Shape
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.keys import OTHER
from diffpolicy.data.source import EpisodeSource
from diffpolicy.modalities.vector import Vector
from diffpolicy.utils.errors import require


class Columns(Settings):
    """Of one observed vector or of the action, flattened, over the training episodes."""

    names: list[str] | None = None
    """None if the data did not name them."""
    low: list[float]
    high: list[float]
    max_step: list[NonNegativeFloat]
    """The largest change from one time step to the next."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        widths = {len(each) for each in (self.names or self.low, self.low, self.high, self.max_step)}
        require(len(widths) == 1, "names, low, high and max_step differ in length.")
        require(np.less_equal(self.low, self.high).all(), "low is above high.")
        return self

    @classmethod
    def of(cls, episodes: Sequence[np.ndarray], names: Sequence[str] | None) -> Self:
        """Each episode is (N, columns)."""
        return cls(
            names=list(names) if names else None,
            low=np.min([values.min(0) for values in episodes], axis=0).tolist(),
            high=np.max([values.max(0) for values in episodes], axis=0).tolist(),
            max_step=np.max([np.abs(np.diff(x, axis=0)).max(0, initial=0) for x in episodes], axis=0).tolist(),
        )

    def covering(self, other: "Columns | None") -> "Columns":
        if not other or len(other.low) != len(self.low):
            return self
        return Columns(
            names=self.names or other.names,
            low=np.minimum(self.low, other.low).tolist(),
            high=np.maximum(self.high, other.high).tolist(),
            max_step=np.maximum(self.max_step, other.max_step).tolist(),
        )


class AliasPart(Settings):
    """Columns `start` to `stop`, on the last axis, of a key that the dataset stores with this `shape`."""

    key: str
    shape: Shape
    start: NonNegativeInt
    stop: NonNegativeInt

    def __str__(self) -> str:
        """As `data.aliases` spells it."""
        is_whole = not self.shape or (self.start, self.stop) == (0, self.shape[-1])
        return self.key if is_whole else f"{self.key}[{self.start}:{self.stop}]"


def describe_columns(design: PolicyDesign, dataset: Dataset) -> dict[str, Any]:
    """The spec's `robot`, `columns`, `action_columns`, `aliases` and `origins`."""
    source, actions = dataset.source, _read(design, dataset, dataset.action_keys)
    vectors = [key for key in dataset.obs_keys if source.keys[key].kind == "vector"]
    return {
        "robot": dataset.profile.robot.with_limits(actions).with_settings(dataset.robot_settings),
        "columns": {key: _columns(source, [key], _read(design, dataset, [key])) for key in vectors},
        "action_columns": _columns(source, dataset.action_keys, actions),
        "aliases": {key: parts for key in dataset.obs_keys if (parts := _alias_parts(source, key))},
        "origins": {key: list(origin) for key, origin in dataset.origins.items()},
    }


def _read(design: PolicyDesign, dataset: Dataset, keys: Sequence[str]) -> list[np.ndarray]:
    """Each training episode's `keys`, side by side."""
    source, episodes = dataset.source, []
    vectors = [Vector(key, design, source.keys[key].shape) for key in keys]
    for episode in dataset.training:
        length = source.episode_lengths[episode]
        parts = [each.read(source, episode, 0, length).reshape(length, -1) for each in vectors]
        episodes.append(np.hstack(parts, dtype=float))
    return episodes


def _columns(source: EpisodeSource, keys: Sequence[str], episodes: Sequence[np.ndarray]) -> Columns:
    names = [name for key in keys for name in source.columns.get(key, ())]
    return Columns.of(episodes, names if len(names) == episodes[0].shape[1] else None)


def _alias_parts(source: EpisodeSource, alias: str) -> list[AliasPart]:
    parts = []
    for key, columns in source.aliases.get(alias, ()):
        if key not in source.keys:  # another of several datasets lacks it
            return []
        stored = source.keys[key]
        shape = stored.shape if stored.kind == OTHER else stored.modality.shape_of(stored)
        start, stop, _ = columns.indices(shape[-1] if shape else 1)
        parts.append(AliasPart(key=key, shape=shape, start=start, stop=stop))
    return parts
