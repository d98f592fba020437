"""Diffusion Policy's replay buffer: `data/<key>` holds episodes end to end, `meta/episode_ends` their ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile, is_zipfile

import numpy as np
import zarr
from zarr.storage import LocalStore, ZipStore

from diffpolicy.console import warn
from diffpolicy.data.source import EpisodeSource, KeyInfo
from diffpolicy.errors import UserError, require

GROUP_MARKERS = (".zgroup", "zarr.json")
LFS_POINTER = b"version https://git-lfs"
SMALL_ARRAY_BYTES = 32 << 20


class ZarrSource(EpisodeSource):
    """Zarr format 2 or 3, as a folder or a zip."""

    format = "zarr"

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading("its layout"):
            root = _open_group(path)
            for required in ("data", "meta/episode_ends"):
                require(
                    required in root,
                    f"{path} has no '{required}'. A replay buffer holds data/<key> arrays and meta/episode_ends.",
                )
            self._arrays = dict(sorted(_arrays_in(root.require_group("data"))))
            ends_array = root["meta/episode_ends"]
            assert isinstance(ends_array, zarr.Array), "meta/episode_ends is not an array"
            ends = self._checked_ends(np.asarray(self._without_pickle("meta/episode_ends", ends_array)[...]))
        self._starts = [0, *ends[:-1]]
        self._counted: set[str] = set()
        self._whole: dict[str, np.ndarray] = {}
        self.episode_lengths = [end - start for start, end in zip(self._starts, ends, strict=True)]
        self.keys = {key: KeyInfo(array.shape[1:], np.dtype(array.dtype)) for key, array in self._arrays.items()}

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        rows = slice(self._starts[episode] + start, self._starts[episode] + stop)
        with self._reading(f"'{key}' of episode {episode}"):
            array = self._without_pickle(key, self._arrays[key])
            if key not in self._counted:
                self._counted.add(key)
                if absent := array.nchunks - array.nchunks_initialized:  # zarr may leave out chunks of zeros
                    warn(
                        f"{absent} of the {array.nchunks} chunks of '{key}' are not in {self.path}, and read as "
                        f"{array.fill_value}. Unless that is what was recorded, the copy is incomplete."
                    )
            if array.nbytes > SMALL_ARRAY_BYTES:
                return np.asarray(array[rows])
            if key not in self._whole:  # one read costs zarr about as much as a thousand rows
                self._whole[key] = np.asarray(array[...])
            return self._whole[key][rows].copy()

    def _checked_ends(self, stored: np.ndarray) -> list[int]:
        name = f"{self.path}: meta/episode_ends"
        require(
            stored.ndim == 1 and stored.size,
            f"{name} must list one end per episode; its shape is {stored.shape}.",
        )
        require(np.all(stored % 1 == 0), f"{name} must hold whole numbers.")
        require(self._arrays, f"{self.path} has no arrays under data/. Copy the dataset again.")
        ends = [int(end) for end in stored]
        for episode, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            require(
                end > start,
                f"{name}[{episode}] is {end}, which is not past {start}, where that episode starts. "
                "Ends are cumulative, and no episode may be empty.",
            )
        lengths = {key: array.shape[0] if array.shape else 0 for key, array in self._arrays.items()}
        wrong = ", ".join(f"data/{key} has {length}" for key, length in lengths.items() if length != ends[-1])
        require(
            not wrong,
            f"{name}[{len(ends) - 1}] says there are {ends[-1]} frames, but {wrong}. Make the lengths agree.",
        )
        return ends

    def _without_pickle(self, key: str, array: zarr.Array) -> zarr.Array:
        codecs = [*array.filters, *array.compressors]
        require(
            not any("pickle" in type(codec).__name__.lower() for codec in codecs),
            f"'{key}' in {self.path} is pickled, and reading it could run code. Store it as plain numbers.",
        )
        return array

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # a damaged store fails in as many ways as there are codecs
            raise UserError(
                f"Cannot read {what} in {self.path}: {error!r}. The dataset is damaged or needs a codec that is "
                "not installed. Copy it again (after a git clone, run `git lfs pull`)."
            ) from error


def _arrays_in(group: zarr.Group) -> Iterator[tuple[str, zarr.Array]]:
    for key, member in group.members(max_depth=None):
        if isinstance(member, zarr.Array):
            yield key, member


def _open_group(path: Path) -> zarr.Group:
    if path.is_dir():
        if not any((path / marker).exists() for marker in GROUP_MARKERS):
            inside = sorted([*path.glob("*.zarr"), *path.glob("*.zarr.zip")])
            hint = f"Did you mean {inside[0]}?" if inside else "Give a .zarr folder or a .zarr.zip file."
            raise UserError(f"{path} is not a zarr replay buffer. {hint}")
        return zarr.open_group(LocalStore(path, read_only=True), mode="r")
    if not is_zipfile(path):
        with path.open("rb") as file:
            require(
                file.read(len(LFS_POINTER)) != LFS_POINTER,
                f"{path} is a Git LFS pointer. Run `git lfs pull`.",
            )
        raise UserError(f"{path} is neither a zarr folder nor a whole zip file. Check the path, or copy it again.")
    # Zipping a folder by hand puts the group one or more levels down.
    with ZipFile(path) as archive:
        members = [name.rpartition("/") for name in archive.namelist()]
    groups = {folder for folder, _, name in members if name in GROUP_MARKERS}
    roots = sorted(group for group in groups if not group or group.rpartition("/")[0] not in groups)
    require(len(roots) == 1, f"{path} holds {len(roots)} zarr groups where one is needed. Zip one dataset alone.")
    return zarr.open_group(ZipStore(path, mode="r"), path=roots[0], mode="r")
