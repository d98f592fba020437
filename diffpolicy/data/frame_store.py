"""Where a camera's frames wait during training: in memory, in a cache file, or still in the dataset."""

import hashlib
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffpolicy.console import progress, warn
from diffpolicy.data.images import CameraReader
from diffpolicy.files import staged

IN_MEMORY_BYTES = 128 << 20
READ_BYTES = 32 << 20
SPARE_DISK_BYTES = 2 << 30
CACHE_VERSION = 1

FrameStore = Callable[[Tensor], Tensor]
"""Row numbers (N,), counted over the chosen episodes end to end -> frames (N,h,w,3) uint8."""


def open_frame_store(camera: CameraReader, episodes: Sequence[int], cache_dir: Path | None) -> FrameStore:
    """Without a `cache_dir`, or without room in it, every frame is read from the dataset when it is needed."""
    lengths = [camera.source.episode_lengths[episode] for episode in episodes]
    size = sum(lengths) * math.prod(camera.shape)
    from_dataset = partial(_read_from_dataset, camera, episodes, np.cumsum([0, *lengths]))
    if cache_dir is None:
        return from_dataset
    if size <= IN_MEMORY_BYTES:
        return partial(torch.index_select, torch.cat(list(_read_all(camera, episodes))), 0)

    cache = cache_dir / f"{_fingerprint(camera, episodes)}.uint8"
    if not cache.exists() or cache.stat().st_size != size:
        cache_dir.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(cache_dir).free < size + SPARE_DISK_BYTES:
            warn(
                f"{cache_dir} has no room for {size / 1e9:.1f} GB of '{camera.key}', so training will be slow. "
                "Set data.cache_dir to a larger disk, or image.resize to a smaller size."
            )
            return from_dataset
        with staged(cache) as draft, draft.open("wb") as file:
            for frames in _read_all(camera, episodes):
                file.write(frames.numpy().data)
    return partial(_read_from_cache, cache, camera.shape)


def _read_all(camera: CameraReader, episodes: Sequence[int]) -> Iterator[Tensor]:
    lengths = camera.source.episode_lengths
    stride = max(1, READ_BYTES // (math.prod(camera.stored.shape) * camera.stored.dtype.itemsize))
    with progress(f"Reading {camera.key}", len(episodes)) as advance:
        for episode in episodes:
            for start in range(0, lengths[episode], stride):
                yield camera.read(episode, start, min(start + stride, lengths[episode]))
            advance()


def _read_from_dataset(camera: CameraReader, episodes: Sequence[int], starts: np.ndarray, rows: Tensor) -> Tensor:
    positions = np.searchsorted(starts, rows.numpy(), side="right") - 1
    frames = (rows.numpy() - starts[positions]).tolist()
    return torch.cat([camera.read(episodes[p], f, f + 1) for p, f in zip(positions, frames, strict=True)])


def _read_from_cache(cache: Path, shape: tuple[int, ...], rows: Tensor) -> Tensor:
    # Plain reads, not a memory map, whose touched pages would count against a job's memory limit.
    frames = np.empty((len(rows), *shape), np.uint8)
    with cache.open("rb") as file:
        for frame, row in zip(frames, rows.tolist(), strict=True):
            file.seek(row * frame.nbytes)
            if file.readinto(frame.data) != frame.nbytes:
                raise OSError(f"{cache} was cut short during training. Resume the run to rebuild it.")
    return torch.from_numpy(frames)


def _fingerprint(camera: CameraReader, episodes: Sequence[int]) -> str:
    """Changes with any file of the dataset and any setting that shapes the cache."""
    path = camera.source.path.resolve()
    files = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in sorted([path, *path.rglob("*")])]
    first_frame = camera.read(episodes[0], 0, 1).numpy().tobytes()  # an alias may now name another camera
    identity = CACHE_VERSION, files, camera.key, camera.shape, camera.keep_aspect, list(episodes), first_frame
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
