"""Writes episodes in the replay buffer layout."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from diffpolicy.utils.errors import require
from diffpolicy.utils.files import staged

CHUNK_BYTES = 2 << 20


def write_replay_buffer(
    path: Path, episodes: Iterable[Mapping[str, np.ndarray]], attributes: Mapping[str, Any]
) -> None:
    """Each episode maps keys to (T, ...) arrays. Zarr format 2, which the original code reads too."""
    require(not path.exists(), f"{path} already exists. Choose another path, or delete it first.")
    with staged(path) as draft:
        root = zarr.open_group(draft, mode="w", zarr_format=2, attributes=dict(attributes))
        data = root.create_group("data")
        arrays: dict[str, zarr.Array] = {}
        lengths = []
        for episode in episodes:
            for key, values in episode.items():
                if key not in arrays:
                    chunks = (max(1, min(4096, CHUNK_BYTES // values[0].nbytes)), *values.shape[1:])
                    arrays[key] = data.create_array(key, shape=(0, *chunks[1:]), chunks=chunks, dtype=values.dtype)
                arrays[key].append(values)
            lengths.append(len(values))
        root.create_group("meta").create_array("episode_ends", data=np.cumsum(lengths, dtype=np.int64))
