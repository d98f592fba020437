"""One key's frames for a run's episodes, end to end, from which batches are gathered."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.cache.frame_store import FrameReader, FrameStore, open_frame_store
from diffpolicy.data.source import EpisodeSource


class Table(Protocol):
    def gather(self, frames_BT: Tensor, rows: slice = slice(None)) -> Tensor:
        """Frame numbers -> (B,T,...). Outside `rows` of the batch, the values may be left undefined."""

    def fingerprint(self) -> bytes:
        """Tells a resumed run whether its data is the same."""

    def load(self) -> None:
        """Do now whatever would make the first `gather` slow."""
        return None


class MemoryTable(Table):
    """With a `lookup`, the values are row numbers in it."""

    def __init__(self, values: np.ndarray, lookup: np.ndarray | None = None) -> None:
        self.values = torch.from_numpy(values)
        self._lookup = None if lookup is None else torch.from_numpy(lookup)

    def gather(self, frames_BT: Tensor, rows: slice = slice(None)) -> Tensor:
        return self.values[frames_BT] if self._lookup is None else self._lookup[self.values[frames_BT]]

    def fingerprint(self) -> bytes:
        return self.values.numpy().tobytes()


class CachedTable(Table):
    """What a modality reads and prepares, in memory or on disk."""

    def __init__(self, modality: Any, source: EpisodeSource, episodes: Sequence[int], cache_dir: Path | None) -> None:
        self._episodes, self._cache_dir = episodes, cache_dir
        self._channel_axis = -3 if modality.group == "frames" else -1  # is stored last, as CPUs convolve fastest

        def prepared(values: np.ndarray) -> np.ndarray:
            # Copying a large frame takes longer than resizing it does.
            own = np.require(values, requirements=["C", "W"]) if modality.group == "frames" else values.copy()
            return modality.prepare(torch.from_numpy(own)).movedim(self._channel_axis, -1).contiguous().numpy()

        blank = prepared(np.zeros((1, *modality.shape), modality.dtype))
        self.reader = FrameReader(
            source,
            modality.key,
            blank.shape[1:],
            blank.dtype,
            (type(modality).__name__, modality.settings),
            lambda episode, start, stop: prepared(modality.read(source, episode, start, stop)),
        )

    @cached_property
    def _store(self) -> FrameStore:
        return open_frame_store(self.reader, self._episodes, self._cache_dir)

    def gather(self, frames_BT: Tensor, rows: slice = slice(None)) -> Tensor:
        wanted = frames_BT[rows]
        values = self._store(wanted.flatten()).unflatten(0, wanted.shape)
        if len(wanted) < len(frames_BT):  # memory that is never written to costs nothing
            own, values = values, values.new_empty(len(frames_BT), *values.shape[1:])
            values[rows] = own
        return values.movedim(-1, self._channel_axis)

    def fingerprint(self) -> bytes:
        """The first frame as stored: resizing may round differently on another processor."""
        return self.reader.source.read(self.reader.key, self._episodes[0], 0, 1).tobytes()

    def load(self) -> None:
        self._store  # noqa: B018
