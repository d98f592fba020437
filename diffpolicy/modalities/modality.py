"""The interface of a kind of observation. Axes: B batch, T observation steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from diffpolicy.config.design import PolicyDesign, Shape
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.source import EpisodeSource
from diffpolicy.utils.errors import UserError, require
from diffpolicy_client.alerts import Alert
from diffpolicy_client.inputs import NO_READING, are_readings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from diffpolicy.data.tables import Table
    from diffpolicy.utils.random import BatchRandom


class Modality:
    """One observation key of a policy. A subclass must give `new_encoder`; the rest suits any array of numbers.

        dataset or robot -> prepare -> (cache, transforms) -> normalise -> to_input -> encoder

    The constructor's arguments after `design` are what `describe` found in the data. They are saved with the policy.
    """

    priority: ClassVar[int] = 0
    """Of the kinds that recognise a key, the highest takes it. The built-in ones are below 0."""
    group: ClassVar[Literal["vectors", "frames", "others"]] = "others"
    """The field of a `Batch` that holds it."""
    dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    """Of the arrays that `predict` and an exported graph take."""
    inherited: ClassVar[tuple[str, ...]] = ()
    """The saved arguments that the weights depend on, which fine-tuning keeps. A mapping is added to."""
    summary = "numbers in the dataset's units"

    def __init__(self, key: str, design: PolicyDesign, shape: Shape) -> None:
        self.key, self.design = key, design
        self.shape = self.tensor_shape = tuple(shape)  # of one time step: as callers give it, and as numbers
        history = design.policy.history_steps
        self.steps = min(history, design.policy.encoded_steps or history)  # how many of the newest are read
        self.normalizer_shape: Shape | None = self.shape  # of its statistics, once prepared; None: not normalised
        self.encoder_id: object = key  # keys with the same id share one encoder

    # In a dataset

    @staticmethod
    def recognises(info: KeyInfo) -> bool:
        """Whether a key is of this kind unless `data.kinds` says otherwise."""
        return False

    @classmethod
    def describe(cls, source: EpisodeSource, key: str, episodes: Sequence[int], design: PolicyDesign) -> dict[str, Any]:
        """The constructor's arguments, from the training episodes."""
        return {"shape": cls.shape_of(source.keys[key])}

    @staticmethod
    def shape_of(info: KeyInfo) -> Shape:
        return info.shape

    @staticmethod
    def fault(frames: np.ndarray) -> str:
        """Why training would refuse these stored frames, if it would."""
        return "" if np.isfinite(frames).all() else "It has a NaN or an infinity."

    @staticmethod
    def preview(frame: np.ndarray, info: KeyInfo, low: float, high: float) -> np.ndarray:
        """One stored frame for people to look at: (H,W,1 or 3) from 0 to 1. `low` and `high` are the key's range."""
        return (frame.reshape(len(np.atleast_1d(frame)), -1, 1).astype(np.float32) - low) / (high - low or 1)

    def read(self, source: EpisodeSource, episode: int, start: int, stop: int) -> np.ndarray:
        """Stored frames as a robot would give them: (stop - start, *shape) of `dtype`."""
        with np.errstate(over="ignore"):  # reported below, as infinity
            values = source.read(self.key, episode, start, stop).astype(self.dtype)
        if self.fault(values):
            frame, fault = next((n, fault) for n, one in enumerate(values, start) if (fault := self.fault(one[None])))
            raise self.refusal(source, episode, frame, fault)
        return values.reshape(-1, *self.shape)

    def refusal(self, source: EpisodeSource, episode: int, frame: int, fault: str) -> UserError:
        return UserError(
            f"Cannot use '{self.key}' at episode {source.label(episode)}, frame {frame} of {source.path}. "
            f"{fault} Repair it, or leave the episode out with data.exclude."
        )

    def table(self, source: EpisodeSource, episodes: Sequence[int], cache_dir: Path | None) -> Table:
        """The prepared frames of these episodes, for training to gather from."""
        from diffpolicy.data.tables import CachedTable

        return CachedTable(self, source, episodes, cache_dir)

    # From a robot

    @property
    def accepted_shapes(self) -> list[Shape]:
        """Datasets and drivers differ on whether a single number has an axis."""
        return [(), (1,)] if self.tensor_shape in ((), (1,)) else [self.tensor_shape]

    def convert(self, given: np.ndarray, leading: Shape) -> np.ndarray:
        """A caller's values as `dtype`. `leading` is () for one time step, or else (B,T) as far as B is known."""
        with np.errstate(over="ignore"):
            values = given.astype(self.dtype)
        require(are_readings(values), f"'{self.key}' {NO_READING}")
        return values

    def alerts(self, values: np.ndarray) -> list[Alert]:
        """About one converted time step, beyond what `diffpolicy_client` measures by itself."""
        return []

    # In a policy

    @property
    def settings(self) -> object:
        """Whatever `prepare` depends on. Its repr names the cache."""
        return None

    def prepare(self, values: Tensor) -> Tensor:
        """Resize or thin (..., *shape), frame by frame. Training caches the result."""
        return values

    def to_input(self, values: Tensor, random: BatchRandom | None = None) -> Tensor:
        """Prepared and normalised (B,T,...) -> what the encoder takes. Training gives `random`, to augment with."""
        return values

    def new_encoder(self) -> nn.Module:
        """A module from (B,T,...) to (B, steps, features) for the newest steps. It has those two attributes."""
        raise NotImplementedError

    def warnings(self, on_cpu: bool) -> Iterator[str]:
        """About settings that will work badly, before training starts."""
        yield from ()

    def check_fine_tune(self, old: Any) -> None:
        """Warn of or refuse a difference from `old`, whose place this key takes in a policy that is fine-tuned."""

    # On the wire and in an export

    def server_metadata(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "dtype": self.dtype.name}

    def export_metadata(self, entries: dict[str, Any]) -> None:
        """Add to the graph's metadata whatever its user needs to make this input."""

    @classmethod
    def continued(
        cls, described: dict[str, Any], before: dict[str, Any], source: EpisodeSource, key: str, episodes: Sequence[int]
    ) -> dict[str, Any]:
        """The saved arguments of a policy that goes on, with these episodes, from one which had those `before`."""
        kept = {name: before[name] for name in cls.inherited if name in before}
        return described | {name: described[name] | x if isinstance(x, dict) else x for name, x in kept.items()}

    def example(self, random: np.random.Generator, leading: Shape) -> np.ndarray:
        """Plausible values (*leading, *tensor_shape), to trace and check a graph with."""
        return random.standard_normal((*leading, *self.tensor_shape), np.float32)
