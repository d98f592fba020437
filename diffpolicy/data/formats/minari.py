"""Minari's HDF5 layout: `data/main_data.hdf5`, with a group for each episode."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from diffpolicy.data.columns import Column, Columns, ColumnSource, episodes_and_unread, only_columns, without_final_row
from diffpolicy.data.io import hdf5
from diffpolicy.data.problems import Problem, attempt, reading
from diffpolicy.data.selection import ACTION_NAMES
from diffpolicy.data.source import EpisodeSource
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import read_json

MAIN_FILE, METADATA = "main_data.hdf5", "metadata.json"
OBSERVATIONS, ACTIONS = "observations", "actions"
OUTCOMES = ("rewards", "terminations", "truncations", "infos")
TUPLE_INDEX = re.compile(r"(?<=/)_index_(?=\d+(/|$))")


def recognises(path: Path) -> bool:
    """The dataset's folder, its `data` folder or the file. Also Arrow storage, so that `open_source` says why not."""
    folder = _data_folder(path)
    if not path.is_dir() and path.name != MAIN_FILE:
        return False
    if (folder / METADATA).is_file():
        return (folder / MAIN_FILE).exists() or (folder / "0" / METADATA).is_file()
    return (folder / MAIN_FILE).is_file() and attempt(_holds_episodes, folder / MAIN_FILE) is True  # before Minari 0.5


def open_source(path: Path) -> EpisodeSource:
    folder = _data_folder(path)
    require(
        (folder / MAIN_FILE).exists(),
        f"{path} is a Minari dataset in Arrow or Parquet storage, and only HDF5 storage is read. Have Minari write it "
        'with data_format="hdf5", or pass its episodes to diffpolicy.train as arrays.',
    )
    with hdf5.opened(folder / MAIN_FILE) as file:
        found = hdf5.open_groups(file, _columns)
    source = ColumnSource(path, "minari", *episodes_and_unread(found), _skip_reason)
    if ACTIONS not in source.keys and (folder / METADATA).is_file():
        with reading(folder / METADATA):
            space = json.loads(read_json(folder / METADATA)["action_space"])
            source.default_actions = list(_leaves(space, ACTIONS))
    return source


def _data_folder(path: Path) -> Path:
    if not path.is_dir():
        return path.parent
    return path / "data" if (path / "data").is_dir() else path


def _holds_episodes(path: Path) -> bool:
    with hdf5.opened(path) as file:
        return f"episode_0/{OBSERVATIONS}" in file


def _columns(group: Any) -> Columns:
    stored = {TUPLE_INDEX.sub("", key): column for key, column in hdf5.columns_of(group).items()}
    lengths = [column.length for key, column in only_columns(stored).items() if key.split("/")[0] == ACTIONS]
    columns = without_final_row(stored, max(lengths, default=0))
    return {_gymnasium_name(key, column): column for key, column in columns.items()}


def _gymnasium_name(key: str, column: Column | Problem) -> str:
    """An observation is named as `env.name=gymnasium` offers it, unless that would pass for something else."""
    if key == OBSERVATIONS:
        return "image" if isinstance(column, Column) and column.info.kind == "image" else "state"
    name = key.removeprefix(f"{OBSERVATIONS}/")
    return key if name.split("/")[0] in (*ACTION_NAMES, *OUTCOMES) else name


def _skip_reason(key: str) -> str:
    return "not under observations" if key.split("/")[0] in (ACTIONS, *OUTCOMES) else ""


def _leaves(space: Mapping[str, Any], key: str) -> Iterator[str]:
    """The keys of a serialised space's arrays, in the order that Gymnasium flattens them in."""
    parts = space.get("subspaces")
    if parts is None:
        yield key
        return
    for name, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        yield from _leaves(part, f"{key}/{name}")
