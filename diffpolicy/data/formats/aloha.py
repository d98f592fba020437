"""ALOHA's and ACT's layout: one HDF5 file per episode, with `action` and `observations/...`."""

import re
from pathlib import Path

from diffpolicy.data.columns import ColumnSource, Episode
from diffpolicy.data.io import hdf5
from diffpolicy.data.source import EpisodeSource, frame_rate
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.parallel import open_all

BASE_ACTION = "base_action"
NUMBERED = re.compile(r"episode_?0*(\d+)")


def recognises(path: Path) -> bool:
    if (path / "meta").is_dir() or (path / "replay_buffer.zarr").is_dir():  # another format, with a stray HDF5 file
        return False
    files = _episode_files(path)
    for file in files:
        try:
            return not hdf5.holds_demos(file)
        except UserError:
            continue
    return any(NUMBERED.search(file.name) for file in files)  # opening them says what is wrong


def open_source(path: Path) -> EpisodeSource:
    hdf5.h5py()
    files = _episode_files(path)
    labels = _labels(files, path if path.is_dir() else path.parent)
    episodes, unread, rates = [], {}, set()

    def open_episode(file: Path) -> Episode:
        with hdf5.opened(file) as root:
            columns = hdf5.columns_of(root, opencv_order=True)
            rates.add(frame_rate(hdf5.attributes(root, "fps").get("fps")))
        columns.pop("compress_len", None)  # a JPEG marks its own end
        return Episode(labels[file], columns)

    for file, episode in open_all("Opening episodes", open_episode, files).items():
        if isinstance(episode, str):
            unread[labels[file]] = episode
        else:
            episodes.append(episode)
    has_group = any(key.startswith("obs") for episode in episodes for key in episode.columns)

    def why_unobserved(key: str) -> str:
        is_observed = not has_group or key.startswith("obs") or key in ("task", BASE_ACTION)
        return "" if is_observed else "not under observations/"

    source = ColumnSource(path, "aloha", episodes, unread, why_unobserved)
    source.fps = rates.pop() if len(rates) == 1 else None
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
            return sorted(files, key=hdf5.natural_order)
    return []


def _labels(files: list[Path], folder: Path) -> dict[Path, str]:
    """`episode_7.hdf5` is episode 7. Where names do not all go like that, they are the labels."""
    numbers = {file: match[1] for file in files if (match := NUMBERED.fullmatch(file.stem))}
    if len(set(numbers.values())) == len(files):
        return numbers
    return {file: file.relative_to(folder).with_suffix("").as_posix() for file in files}
