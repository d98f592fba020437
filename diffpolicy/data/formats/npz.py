"""A folder with one `.npz` file per episode."""

from pathlib import Path

from diffpolicy.data.columns import ColumnSource
from diffpolicy.data.io import npz
from diffpolicy.data.io.episode_files import open_episodes
from diffpolicy.data.source import EpisodeSource

EPISODE_FILES = "[!.]*.npz"
OTHER_FORMATS = ("meta", "*/meta", "*.zarr", "*.zarr.zip", "*.hdf5", "*.h5")
"""Beside one of these, an `.npz` file holds statistics or the like."""


def recognises(path: Path) -> bool:
    return any(path.glob(EPISODE_FILES)) and not any(any(path.glob(pattern)) for pattern in OTHER_FORMATS)


def open_source(path: Path) -> EpisodeSource:
    return ColumnSource(path, "npz", *open_episodes(path, list(path.glob(EPISODE_FILES)), npz.columns_in))
