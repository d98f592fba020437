"""ALOHA's and ACT's layout: one HDF5 file per episode, with `action` and `observations/...`."""

from pathlib import Path

from diffpolicy.data.clocks import set_rate
from diffpolicy.data.columns import Column, ColumnSource
from diffpolicy.data.formats import minari
from diffpolicy.data.io import hdf5
from diffpolicy.data.io.episode_files import NUMBERED, natural_order, open_episodes
from diffpolicy.data.problems import Problem, attempt
from diffpolicy.data.source import EpisodeSource, frame_rate

BASE_ACTION = "base_action"


def recognises(path: Path) -> bool:
    if (path / "meta").is_dir() or (path / "replay_buffer.zarr").is_dir():  # another format, with a stray HDF5 file
        return False
    files = _episode_files(path)
    if any(map(minari.recognises, files)):
        return False
    for file in files:
        if isinstance(holds_demos := attempt(hdf5.holds_demos, file), bool):
            return not holds_demos
    return any(NUMBERED.search(file.name) for file in files)  # opening them says what is wrong


def open_source(path: Path) -> EpisodeSource:
    hdf5.h5py()
    rates: dict[str, float | None] = {}

    def columns_in(file: Path) -> dict[str, Column | Problem]:
        with hdf5.opened(file) as root:
            columns = hdf5.columns_of(root, opencv_order=True)
            rates[file.stem] = frame_rate(hdf5.attributes(root, "fps").get("fps"))
        columns.pop("compress_len", None)  # a JPEG marks its own end
        return columns

    episodes, unread = open_episodes(path if path.is_dir() else path.parent, _episode_files(path), columns_in)
    has_group = any(key.startswith("obs") for episode in episodes for key in episode.columns)

    def skip_reason(key: str) -> str:
        is_observed = not has_group or key.startswith("obs") or key in ("task", BASE_ACTION)
        return "" if is_observed else "not under observations/"

    source = ColumnSource(path, "aloha", episodes, unread, skip_reason)
    stated = {e: rates.get(f"episode_{source.label(e)}") for e in range(len(source.episode_lengths))}
    set_rate(source, {episode: rate for episode, rate in stated.items() if rate})
    if source.default_actions and BASE_ACTION in source.keys and BASE_ACTION not in source.gaps:
        source.default_actions.append(BASE_ACTION)
    return source


def _episode_files(path: Path) -> list[Path]:
    """The file itself, the files in the folder, or one file in each of several folders in it."""
    if not path.is_dir():
        return [path] if hdf5.is_hdf5(path) else []
    for pattern in ("[!.]*", "[!.]*/[!.]*"):
        files = [file for suffix in hdf5.SUFFIXES for file in path.glob(pattern + suffix) if not file.is_dir()]
        if files and (pattern == "[!.]*" or len({file.parent for file in files}) == len(files)):
            return sorted(files, key=natural_order)
    return []
