"""Decoded frames on disk: a folder per camera and setting, a file per shard of an episode.

A file's name is a hash of where its frames came from, and it appears whole or not at all. So an interrupted
build carries on, a changed source misses, and runs with other splits of the same data share the files.
"""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from diffpolicy.data.cache.housekeeping import ABOUT, hold
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.limits import frame_bytes
from diffpolicy.data.source import EpisodeSource
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import staged
from diffpolicy.utils.parallel import in_parallel

CACHE_VERSION = 3
SAMPLED_FILES, SAMPLES, SAMPLE_BYTES = 16, 16, 4096
READ_BYTES = 16 << 20
SHARD_BYTES = 512 << 20
"""Of frames as the dataset stores them: a few seconds of decoding, which is what an interruption may lose."""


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


@dataclass(frozen=True)
class Shard:
    episode: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


def split_into_shards(reader: FrameReader, episodes: Sequence[int]) -> list[Shard]:
    lengths, most = reader.source.episode_lengths, max(1, SHARD_BYTES // frame_bytes(reader.stored))
    return [Shard(e, start, min(start + most, lengths[e])) for e in episodes for start in range(0, lengths[e], most)]


def decode(reader: FrameReader, shard: Shard) -> Iterator[np.ndarray]:
    """A few frames at a time."""
    at_once = max(1, READ_BYTES // frame_bytes(reader.stored))
    for start in range(shard.start, shard.stop, at_once):
        yield reader.read(shard.episode, start, min(start + at_once, shard.stop))


class FrameCache:
    def __init__(self, reader: FrameReader, shards: Sequence[Shard], cache_dir: Path) -> None:
        self.reader, self._shards = reader, shards
        self._frame_bytes = math.prod(reader.shape) * reader.dtype.itemsize
        settings = CACHE_VERSION, reader.stored, reader.shape, reader.dtype.str, reader.settings
        self._folder = cache_dir / f"frames-{_digest(settings)}"
        signature = cache(partial(_file_signature, cache_dir=cache_dir.resolve()))
        self._files = []
        for shard in shards:
            files, place = reader.source.origin(reader.key, shard.episode)
            self._files.append(self._folder / _digest(([*map(signature, files)], place, shard.start, shard.stop)))

    def hold(self) -> None:
        """Keep other processes from removing these files, for as long as this object lives."""
        self._held = hold(self._folder, self._files)

    def missing_bytes(self) -> int:
        return sum(len(shard) for _, shard in self._missing()) * self._frame_bytes

    def fill(self) -> None:
        """Of several processes, one decodes while the others wait."""
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / ".lock")
        try:
            lock.acquire(timeout=1)
        except Timeout:
            log.info(f"Waiting   for another process that is filling {self._folder}")
            lock.acquire()
        try:
            for leftover in self._folder.glob(".partial-*"):  # of a process that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            if missing := self._missing():
                log.info(f"Caching   {self.reader.key}: {self.missing_bytes() / 1e6:,.0f} MB in {self._folder}")
                about = f"{self.reader.key} {list(self.reader.shape)} of {self.reader.source.path.absolute()}"
                (self._folder / ABOUT).write_text(about, "utf-8", "replace")
                in_parallel(f"Decoding {self.reader.key}", lambda item: self._write(*item), missing)
        finally:
            lock.release()

    def read_into(self, frames: np.ndarray, shard: int, offset: int) -> None:
        # Plain reads, not a memory map, whose touched pages would count against a job's memory limit.
        try:
            with (path := self._files[shard]).open("rb") as file:
                file.seek(offset * self._frame_bytes)
                if file.readinto(frames.data.cast("B")) != frames.nbytes:
                    raise OSError("it was cut short")
        except OSError as error:
            raise UserError(f"Cannot read the cache file {path}: {error}. Resume the run to rebuild it.") from error

    def _missing(self) -> list[tuple[Path, Shard]]:
        return [
            (file, shard)
            for file, shard in dict(zip(self._files, self._shards, strict=True)).items()
            if not file.is_file() or file.stat().st_size != len(shard) * self._frame_bytes
        ]

    def _write(self, path: Path, shard: Shard) -> None:
        with staged(path) as draft, draft.open("wb") as file:
            for frames in decode(self.reader, shard):
                file.write(frames.data)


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
        if Path(folder) == cache_dir or ("config.yaml" in names and Path(folder) != root and _is_run(Path(folder))):
            folders.clear()
        else:
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (Path(folder, name) for name in sorted(names))


def _is_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("metrics.jsonl", "checkpoints"))
