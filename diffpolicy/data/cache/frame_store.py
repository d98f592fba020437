"""Where a camera's frames wait during training: in memory, in cache files, or still in the dataset."""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from diffpolicy.data.cache import housekeeping
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.limits import frame_bytes
from diffpolicy.data.source import EpisodeSource
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import staged
from diffpolicy.utils.parallel import in_parallel

CACHE_VERSION = 3
SAMPLED_FILES, SAMPLES, SAMPLE_BYTES = 16, 16, 4096
IN_MEMORY_BYTES = 128 << 20
READ_BYTES = 4 << 20  # so that decoded frames are still in the processor's cache when they are resized
SHARD_BYTES = 512 << 20
"""Of frames as the dataset stores them: a few seconds of decoding, which is what an interruption may lose."""

Shard = tuple[int, int, int]
"""An episode, and the start and stop of some of its frames."""
FrameStore = Callable[[Tensor], Tensor]
"""Row numbers (N,), counted over the chosen episodes end to end -> frames (N, *shape) of the reader's dtype."""


@dataclass(frozen=True)
class FrameReader:
    """Gives one key in the form that training takes it."""

    source: EpisodeSource
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    settings: object
    """Whatever else changes the result. Its repr goes into the cache's name."""
    read: Callable[[int, int, int], np.ndarray]
    """(episode, start, stop) -> those frames."""

    @property
    def stored(self) -> KeyInfo:
        return self.source.keys[self.key]


def open_frame_store(reader: FrameReader, episodes: Sequence[int], cache_dir: Path | None) -> FrameStore:
    """Without a `cache_dir`, or without room in it, every frame is read from the dataset when it is needed."""
    store = _Decoding(reader, episodes)
    if cache_dir is None:
        return store
    rows, in_memory = int(store.starts[-1]), reader.source.in_memory  # so it fits, and has no files to know a cache by
    fits_in_memory = in_memory or rows * store.frame_bytes <= IN_MEMORY_BYTES
    if not in_memory and not (fits_in_memory and rows * frame_bytes(reader.stored) <= IN_MEMORY_BYTES):
        cached = _Cached(reader, episodes, cache_dir)
        try:
            store = cached.filled()
        except OSError as error:
            log.warning(
                f"Cannot cache '{reader.key}' in {cache_dir} ({error}), so it is read from the dataset, which may be "
                "slow. Set data.cache_dir to a larger disk, or image.resize to a smaller size."
            )
    if not fits_in_memory:
        return store
    frames = store.read_all()
    return lambda rows: torch.from_numpy(frames[rows.numpy()])


class _Decoding:
    """Reads frames from the dataset each time."""

    def __init__(self, reader: FrameReader, episodes: Sequence[int]) -> None:
        lengths, most = reader.source.episode_lengths, max(1, SHARD_BYTES // frame_bytes(reader.stored))
        self.reader, self.frame_bytes = reader, math.prod(reader.shape) * reader.dtype.itemsize
        self.shards = [(e, n, min(n + most, lengths[e])) for e in episodes for n in range(0, lengths[e], most)]
        self.starts = np.cumsum([0, *(stop - start for _, start, stop in self.shards)])

    def __call__(self, rows: Tensor) -> Tensor:
        rising, order = np.unique(rows.numpy(), return_inverse=True)  # so that a video is only ever read forwards
        frames: list[np.ndarray] = []
        for number, offset, place in self._runs(rising):
            episode, start, _ = self.shards[number]
            frames += self._decode((episode, start + offset, start + offset + place.stop - place.start))
        return torch.from_numpy(np.concatenate(frames)[order])

    def read_all(self) -> np.ndarray:
        title = f"Reading {self.reader.key}"
        return np.concatenate(in_parallel(title, lambda shard: np.concatenate(list(self._decode(shard))), self.shards))

    def _decode(self, shard: Shard) -> Iterator[np.ndarray]:
        """A few frames at a time."""
        (episode, start, stop), at_once = shard, max(1, READ_BYTES // frame_bytes(self.reader.stored))
        return (self.reader.read(episode, first, min(first + at_once, stop)) for first in range(start, stop, at_once))

    def _runs(self, rows: np.ndarray) -> Iterator[tuple[int, int, slice]]:
        """Each run of consecutive rows within one shard: the shard, its first row there, and its place in `rows`."""
        shards = np.searchsorted(self.starts, rows, side="right") - 1
        breaks = (np.flatnonzero((np.diff(rows) != 1) | (np.diff(shards) != 0)) + 1).tolist()
        for first, stop in pairwise([0, *breaks, len(rows)]):
            yield int(shards[first]), int(rows[first] - self.starts[shards[first]]), slice(first, stop)


class _Cached(_Decoding):
    """Decoded frames on disk: a folder per camera and setting, a file per shard.

    A file's name is a hash of where its frames came from, and it appears whole or not at all. So an interrupted
    build carries on, a changed source misses, and runs with other splits of the same data share the files.
    """

    def __init__(self, reader: FrameReader, episodes: Sequence[int], cache_dir: Path) -> None:
        super().__init__(reader, episodes)
        settings = CACHE_VERSION, reader.stored, reader.shape, reader.dtype.str, reader.settings
        self._folder, self._files = cache_dir / f"frames-{_digest(settings)}", list[Path]()
        signature = cache(partial(_file_signature, cache_dir=cache_dir.resolve()))
        for episode, start, stop in self.shards:
            files, place = reader.source.origin(reader.key, episode)
            self._files.append(self._folder / _digest(([*map(signature, files)], place, start, stop)))
        with suppress(OSError):  # a cache that is full and read-only still serves
            self._hold = housekeeping.hold(self._folder, self._files)  # for as long as this object lives

    def filled(self) -> Self:
        """Of several processes, one decodes while the others wait."""
        if not self._missing():
            return self
        housekeeping.make_room(self._folder.parent, self._missing_bytes())
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / ".lock")
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            log.info(f"Waiting   for another process that is filling {self._folder}")
            held = lock.acquire()
        with held:
            for leftover in self._folder.glob(".partial-*"):  # of a process that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            if missing := self._missing():
                log.info(f"Caching   {self.reader.key}: {self._missing_bytes() / 1e6:,.0f} MB in {self._folder}")
                about = f"{self.reader.key} {list(self.reader.shape)} of {self.reader.source.path.absolute()}"
                (self._folder / housekeeping.ABOUT).write_text(about, "utf-8", "replace")
                in_parallel(f"Decoding {self.reader.key}", lambda item: self._write(*item), list(missing.items()))
        return self

    def __call__(self, rows: Tensor) -> Tensor:
        frames = np.empty((len(rows), *self.reader.shape), self.reader.dtype)
        for number, offset, place in self._runs(rows.numpy()):
            # Plain reads, not a memory map, whose touched pages would count against a job's memory limit.
            try:
                with (path := self._files[number]).open("rb") as file:
                    file.seek(offset * self.frame_bytes)
                    if file.readinto(frames[place].data.cast("B")) != frames[place].nbytes:
                        raise OSError("it was cut short")
            except OSError as error:
                raise UserError(f"Cannot read the cache file {path}: {error}. Resume the run to rebuild it.") from error
        return torch.from_numpy(frames)

    def read_all(self) -> np.ndarray:
        return self(torch.arange(self.starts[-1])).numpy()

    def _missing(self) -> dict[Path, Shard]:
        return {
            file: (episode, start, stop)
            for file, (episode, start, stop) in zip(self._files, self.shards, strict=True)
            if not file.is_file() or file.stat().st_size != (stop - start) * self.frame_bytes
        }

    def _missing_bytes(self) -> int:
        return sum(stop - start for _, start, stop in self._missing().values()) * self.frame_bytes

    def _write(self, path: Path, shard: Shard) -> None:
        with staged(path) as draft, draft.open("wb") as file:
            file.writelines(frames.data for frames in self._decode(shard))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:24]


def _file_signature(path: Path, cache_dir: Path) -> str:
    """Changes when a file, or any file in a folder, is written to; not when it is moved, or its permissions change."""
    path = path.resolve()
    files = [file for file in (_data_files_in(path, cache_dir) if path.is_dir() else [path]) if file.is_file()]
    states = [(str(file.relative_to(path)), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    return _digest([states, *map(_sample, files[:: len(files) // SAMPLED_FILES + 1])])


def _sample(path: Path) -> str:
    """Tells apart files of one size whose times were reset, as some archives do."""
    digest, last = hashlib.sha256(), max(0, path.stat().st_size - SAMPLE_BYTES)
    with path.open("rb", buffering=0) as file:
        for number in range(SAMPLES + 1):
            file.seek(last * number // SAMPLES)
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def _data_files_in(root: Path, cache_dir: Path) -> Iterator[Path]:
    """Not the cache, run folders or a tool's hidden folders, which may sit among the data."""
    for folder, folders, names in os.walk(root):
        is_run = "config.yaml" in names and ("metrics.jsonl" in names or "checkpoints" in folders)
        if Path(folder) == cache_dir or (is_run and Path(folder) != root):
            folders.clear()
        else:
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (Path(folder, name) for name in sorted(names))
