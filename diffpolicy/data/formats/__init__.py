"""One module per dataset format. Each has `recognises(path) -> bool` and `open_source(path) -> EpisodeSource`.

One that sets `TAKES_SETTINGS` is given the `DataSettings` as well, and one that sets `IS_LAST_RESORT` is asked last.
Another package adds one by naming its module in the entry point group `diffpolicy.formats`.
"""

import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from diffpolicy.config.settings import DataSettings
from diffpolicy.data.arrays import Episodes, open_arrays
from diffpolicy.data.clocks import follow_timestamps
from diffpolicy.data.problems import check_file
from diffpolicy.data.source import EpisodeSource, View
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.hub import download_dataset, is_address
from diffpolicy.utils.text import listed

SUPPORTED = "a LeRobot, Minari or RLDS folder, ROS bags, HDF5 or .npz files, a .zarr or a .zarr.zip"
ARCHIVES = (".tar", ".gz", ".tgz", ".xz", ".zst", ".7z", ".rar")
LEVELS_SEARCHED = 3
MAX_ENTRIES_SEARCHED = 2_000


def open_source(data: str | Path | Episodes, settings: DataSettings | None = None) -> EpisodeSource:
    """Open a folder, a file or `hf://owner/name[@revision]` in whichever format it is, or a list of episodes."""
    if isinstance(data, str | Path):
        source = _open_path(
            download_dataset(data) if is_address(data) else Path(data).expanduser(), settings or DataSettings()
        )
    else:
        source = open_arrays(data)
    follow_timestamps(source)
    return source


def _open_path(path: Path, settings: DataSettings) -> EpisodeSource:
    try:
        require(path.exists() or path.is_symlink(), f"{path} does not exist. Give a folder, a file or hf://owner/name.")
        if not path.is_dir():
            check_file(path)
        if module := _format_of(path):
            takes_settings = getattr(module, "TAKES_SETTINGS", False)
            source = module.open_source(path, settings) if takes_settings else module.open_source(path)
            return source if EpisodeSource in type(source).__mro__ else View(source)  # a plugin may not subclass it
        return _open_path(_only_dataset_in(path), settings)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}. Check the path and its permissions.") from error


@cache
def _formats() -> list[ModuleType]:
    plugins = [plugin.load() for plugin in entry_points(group="diffpolicy.formats")]
    own = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return sorted(plugins + own, key=lambda module: getattr(module, "IS_LAST_RESORT", False))


def _format_of(path: Path) -> ModuleType | None:
    return next((module for module in _formats() if module.recognises(path)), None)


def task_folders(data: str | Path | Episodes) -> list[Path]:
    """Of a folder that has a folder for each task, with a dataset in each. Empty for anything else."""
    if not isinstance(data, str | Path) or not (path := Path(data).expanduser()).is_dir() or _is_dataset(path):
        return []
    if len(found := _datasets_in(path)) < 2 or any(each.parent == path and each.is_file() for each in found):
        return []
    folders = [folder for folder in sorted(path.glob("[!._]*/")) if _is_dataset(folder) or _datasets_in(folder)]
    return folders if len(folders) > 1 else []


def _datasets_in(path: Path) -> list[Path]:
    """Those that lie least deep."""
    level = [path]
    for _ in range(LEVELS_SEARCHED):
        level = [entry for folder in level if folder.is_dir() for entry in sorted(folder.glob("[!._]*"))]
        del level[MAX_ENTRIES_SEARCHED:]
        if found := [entry for entry in level if entry.suffix != ".npz" and _is_dataset(entry)]:
            return found
    return []


def _only_dataset_in(path: Path) -> Path:
    """For a path that is no dataset itself: the one that it holds, as an unpacked archive or a repository may."""
    if found := _datasets_in(path):
        require(
            len(found) == 1,
            f"{path} holds {len(found)} datasets: {listed(found)}. "
            "Give one as data.path, and any others to train on as data.more_paths=[...].",
        )
        return found[0]
    for parent in path.absolute().parents[: LEVELS_SEARCHED + 1]:
        if (parent / "meta").is_dir() and _is_dataset(parent):
            raise UserError(f"{path} is only part of a dataset. Did you mean {parent}?")
    hint = "Unpack it first." if path.suffix in ARCHIVES else f"Give {SUPPORTED}."
    raise UserError(f"{path} is not a dataset in a known format. {hint}")


def _is_dataset(path: Path) -> bool:
    try:
        return _format_of(path) is not None
    except OSError:
        return False
