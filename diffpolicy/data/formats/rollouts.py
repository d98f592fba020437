"""What `eval.record` and `serve --record` write: `rollouts.json`, beside a folder of `.npz` episodes."""

from pathlib import Path

from diffpolicy.data import limits
from diffpolicy.data.columns import Column, Columns, ColumnSource, end_to_end, episodes_and_unread
from diffpolicy.data.io import npz
from diffpolicy.data.io.episode_files import episode_labels, natural_order, open_all
from diffpolicy.data.io.recorder import DESCRIPTION, EPISODES, FORMAT_VERSION, PARTS
from diffpolicy.data.source import EpisodeSource, fitting_names, frame_rate
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import check_version, read_json


def recognises(path: Path) -> bool:
    return (path / DESCRIPTION).is_file()


def open_source(path: Path) -> EpisodeSource:
    description = read_json(path / DESCRIPTION)
    check_version(path / DESCRIPTION, description.get("format_version"), FORMAT_VERSION)
    # A whole file takes the place of the parts that it was joined from.
    unfinished = {part.parent for part in path.glob(f"{EPISODES}/[!.]*{PARTS}/*.npz")}
    by_name = {file.stem: file for file in [*unfinished, *path.glob(f"{EPISODES}/[!.]*.npz")]}
    require(files := sorted(by_name.values(), key=natural_order), f"{path} has no episode yet.")
    columns = description.get("columns")
    require(isinstance(columns, dict), f"{path / DESCRIPTION} has lost its columns. Restore it from a copy.")
    limits.check_limit(path / EPISODES, len(files), limits.MAX_EPISODES, "episodes")
    labels, opened = episode_labels(path / EPISODES, files), open_all("Opening episodes", _columns_in, files)
    source = ColumnSource(path, "rollouts", *episodes_and_unread({labels[file]: opened[file] for file in files}))
    source.fps = frame_rate(description.get("fps"))
    source.columns = fitting_names(columns, source.keys)
    return source


def _columns_in(path: Path) -> Columns:
    """Of an episode that has not ended, what has been written so far."""
    if not path.is_dir():
        return npz.columns_in(path)
    parts = [npz.columns_in(part) for part in sorted(path.glob("*.npz"))]
    columns = {key: [column for part in parts if isinstance(column := part.get(key), Column)] for key in parts[0]}
    return {key: end_to_end(own) for key, own in columns.items() if len(own) == len(parts)}
