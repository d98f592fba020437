"""Where a camera's frames wait during training: in memory, in cache files, or still in the dataset."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.cache import housekeeping
from diffpolicy.data.cache.frame_cache import FrameCache, FrameReader, Shard, decode, split_into_shards
from diffpolicy.data.limits import frame_bytes
from diffpolicy.utils.console import log
from diffpolicy.utils.parallel import in_parallel

IN_MEMORY_BYTES = 128 << 20
SPARE_DISK_BYTES = 2 << 30

FrameStore = Callable[[Tensor], Tensor]
"""Row numbers (N,), counted over the chosen episodes end to end -> frames (N, *shape) of the reader's dtype."""


def open_frame_store(reader: FrameReader, episodes: Sequence[int], cache_dir: Path | None) -> FrameStore:
    """Without a `cache_dir`, or without room in it, every frame is read from the dataset when it is needed."""
    shards = split_into_shards(reader, episodes)
    starts = np.cumsum([0, *map(len, shards)])
    rows = int(starts[-1])
    from_dataset = partial(_read_from_dataset, reader, shards, starts)
    if cache_dir is None:
        return from_dataset
    in_memory = reader.source.in_memory  # so it fits, and has no files to know a cache by
    fits_in_memory = in_memory or rows * math.prod(reader.shape) * reader.dtype.itemsize <= IN_MEMORY_BYTES
    is_quick_to_read = in_memory or (fits_in_memory and rows * frame_bytes(reader.stored) <= IN_MEMORY_BYTES)
    cache = None if is_quick_to_read else _filled_cache(reader, shards, cache_dir)
    if cache:
        from_cache = partial(_read_from_cache, cache, starts)
        return partial(_select, from_cache(torch.arange(rows)).numpy()) if fits_in_memory else from_cache
    if not fits_in_memory:
        return from_dataset
    decoded = in_parallel(f"Reading {reader.key}", lambda shard: np.concatenate(list(decode(reader, shard))), shards)
    return partial(_select, np.concatenate(decoded))


def _filled_cache(reader: FrameReader, shards: Sequence[Shard], cache_dir: Path) -> FrameCache | None:
    cache = FrameCache(reader, shards, cache_dir)
    with suppress(OSError):  # a cache that is full and read-only still serves
        cache.hold()
    try:
        if needed := cache.missing_bytes():
            _make_room(cache_dir, needed)
            cache.fill()
    except OSError as error:
        log.warning(
            f"Cannot cache '{reader.key}' in {cache_dir} ({error}), so it is read from the dataset, which may be "
            "slow. Set data.cache_dir to a larger disk, or image.resize to a smaller size."
        )
        return None
    return cache


def _make_room(cache_dir: Path, needed: int) -> None:
    cache_dir.mkdir(parents=True, exist_ok=True)
    used, limit = (
        sum(stat.st_size for stat in housekeeping.cached_files(cache_dir).values()),
        housekeeping.limit_bytes(),
    )
    past_limit, past_disk = used + needed - limit, needed + SPARE_DISK_BYTES - shutil.disk_usage(cache_dir).free
    if not housekeeping.evict(cache_dir, max(past_limit, past_disk)):
        where = f" within {housekeeping.LIMIT_VARIABLE}={limit / 1e9:g}" * (past_limit > past_disk)
        raise OSError(f"no room for {needed / 1e9:.1f} GB{where}")


def _select(frames: np.ndarray, rows: Tensor) -> Tensor:
    return torch.from_numpy(frames[rows.numpy()])


def _runs(rows: np.ndarray, starts: np.ndarray) -> Iterator[tuple[int, int, slice]]:
    """Each run of consecutive rows within one shard: the shard, its first row there, and its place in `rows`."""
    shards = np.searchsorted(starts, rows, side="right") - 1
    breaks = (np.flatnonzero((np.diff(rows) != 1) | (np.diff(shards) != 0)) + 1).tolist()
    for first, stop in zip([0, *breaks], [*breaks, len(rows)], strict=True):
        yield int(shards[first]), int(rows[first] - starts[shards[first]]), slice(first, stop)


def _read_from_dataset(reader: FrameReader, shards: Sequence[Shard], starts: np.ndarray, rows: Tensor) -> Tensor:
    rising, order = np.unique(rows.numpy(), return_inverse=True)  # so that a video is only ever read forwards
    frames: list[np.ndarray] = []
    for shard, offset, place in _runs(rising, starts):
        start = shards[shard].start + offset
        frames += decode(reader, Shard(shards[shard].episode, start, start + place.stop - place.start))
    return torch.from_numpy(np.concatenate(frames)[order])


def _read_from_cache(cache: FrameCache, starts: np.ndarray, rows: Tensor) -> Tensor:
    frames = np.empty((len(rows), *cache.reader.shape), cache.reader.dtype)
    for shard, offset, place in _runs(rows.numpy(), starts):
        cache.read_into(frames[place], shard, offset)
    return torch.from_numpy(frames)
