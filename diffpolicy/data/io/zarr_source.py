"""Diffusion Policy's replay buffer: `data/<key>` holds episodes end to end, `meta/episode_ends` their ends."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from threading import Lock
from zipfile import ZipFile, is_zipfile

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.core.sync import sync
from zarr.storage import LocalStore, ZipStore

from diffpolicy.data import limits
from diffpolicy.data.columns import as_described, describe
from diffpolicy.data.io.zarr_chunks import with_checks
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Cause, Conflict, Problem, check_file, reading
from diffpolicy.data.selection import ACTION_NAMES, STATE
from diffpolicy.data.source import EpisodeSource, fitting_names, frame_rate
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, import_extra, require
from diffpolicy.utils.files import staged
from diffpolicy.utils.text import listed

GROUP_MARKERS = (".zgroup", "zarr.json")
IMAGE_CODEC = re.compile(r"imagecodecs_(jpegxl|jpeg2k|jpegls|jpegxr|jpeg|png|webp|avif|qoi|tiff)\b")
COPY_AGAIN = "copy the dataset again, hidden files included"
SMALL_ARRAY_BYTES = 32 << 20
HOLE_ROWS = 16
PROBED_CHUNKS = 4

WRITTEN_CHUNK_BYTES = 2 << 20


class ZarrSource(EpisodeSource):
    """Zarr format 2 or 3, as a folder or a zip."""

    format = "zarr"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problems: list[Problem] = []  # grows as keys are read: counting the chunks of all of them takes long
        with self._reading("its layout"):
            store, group = _open_store(path, self.problems)
            root = zarr.open_group(store, path=group, mode="r", use_consolidated=False)
            for required in ("data", "meta/episode_ends"):
                require(required in root, f"{path} has no '{required}'. If it is a replay buffer, {COPY_AGAIN}.")
            members = dict(_members(root.require_group("data"), path, []))
            self._arrays = {key: array for key in sorted(members) if (array := members[key]) is not None}
            if strays := [key for key in members if key not in self._arrays]:
                found = f"Cannot use {listed(strays)} under data/ in {path}: no array is described there."
                self.problems.append(Problem(f"{found} If one should be, {COPY_AGAIN}.", Cause.MISSING))
            ends_array = root["meta/episode_ends"]
            assert isinstance(ends_array, zarr.Array), "meta/episode_ends is not an array"
            limits.check_limit(f"{path}: meta/episode_ends", ends_array.size, limits.MAX_EPISODES, "entries")
            limits.check_limit(f"{path}: meta/episode_ends", ends_array.nbytes, limits.METADATA_BYTES, "bytes")
            ends = self._checked_ends(np.asarray(with_checks(ends_array, f"'meta/episode_ends' in {path}")[...]))
            self.keys = {key: describe(array.shape, np.dtype(array.dtype)) for key, array in self._arrays.items()}
            self.fps = frame_rate(root.attrs.get("fps"))
            self.columns = fitting_names(root.attrs.get("columns"), self.keys)
        self._starts = [0, *ends[:-1]]
        self._blocks: dict[str, _Blocks] = {}
        self.episode_lengths = [end - start for start, end in zip(self._starts, ends, strict=True)]
        limits.check_limit(path, ends[-1], limits.MAX_FRAMES, "frames")
        longest = max(self.episode_lengths)
        for key, array in self._arrays.items():
            limits.check_array(f"'{key}' in {path}", longest, KeyInfo(array.shape[1:], np.dtype(array.dtype)))

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        return [self.path / "data" / key if self.path.is_dir() else self.path], (key, self._starts[episode])

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        with self._reading(f"'{key}' of episode {episode}"):
            if key not in self._blocks:
                array = with_checks(self._arrays[key], f"'{key}' in {self.path}")
                self._blocks[key] = _Blocks(array, array.shape[0] // len(self._starts))
                if absent := array.nchunks - array.nchunks_initialized:  # zarr may leave out chunks of zeros
                    message = (
                        f"{absent} of the {array.nchunks} chunks of '{key}' are not in {self.path}, and read as "
                        f"{array.fill_value}. Unless that is what was recorded, the copy is incomplete."
                    )
                    is_motion = (key in ACTION_NAMES or STATE.search(key)) and self.keys[key].kind == "vector"
                    kind = Conflict if is_motion and _has_hole(array) else Problem
                    self.problems.append(kind(message, Cause.MISSING))
                    log.warning(message)
            values = self._blocks[key].read(self._starts[episode] + start, self._starts[episode] + stop)
        return as_described(values, self.keys[key])

    def _checked_ends(self, stored: np.ndarray) -> list[int]:
        name = f"{self.path}: meta/episode_ends"
        require(stored.ndim == 1 and stored.size, f"{name} must list one end per episode; its shape is {stored.shape}.")
        require(np.all(stored % 1 == 0), f"{name} must hold whole numbers.")
        require(self._arrays, f"{self.path} has no arrays under data/. Copy the dataset again.")
        ends = [int(end) for end in stored]
        for episode, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            require(end > start, f"{name}[{episode}] is {end}, not past {start}. Cumulative ends must increase.")
        lengths = {key: array.shape[0] if array.shape else 0 for key, array in self._arrays.items()}
        wrong = ", ".join(f"data/{key} has {length}" for key, length in lengths.items() if length != ends[-1])
        require(not wrong, f"{name}[{len(ends) - 1}] says there are {ends[-1]} frames, but {wrong}. Make them agree.")
        return ends

    def _reading(self, what: str) -> AbstractContextManager[None]:
        advice = "It is damaged or needs a missing codec. Copy it again (after a git clone, run `git lfs pull`)."
        return reading(f"{what} in {self.path}", advice)


class _Blocks:
    """Reads an array's rows. Where one decompression serves many reads, the latest results are kept."""

    def __init__(self, array: zarr.Array, episode_rows: int) -> None:
        self._array, self._lock = array, Lock()
        is_small = array.nbytes <= SMALL_ARRAY_BYTES  # a read costs as much as 1,000 rows
        self._rows = rows = array.shape[0] if is_small else min(array.chunks[0], array.shape[0])
        size = array.nbytes // array.shape[0] * rows
        self._keeps = is_small or ((rows > 2 * episode_rows or size > SMALL_ARRAY_BYTES) and size <= limits.BLOCK_BYTES)
        self._is_light = size <= SMALL_ARRAY_BYTES
        self._block = lru_cache(maxsize=2 if self._keeps else PROBED_CHUNKS)(
            lambda start: np.asarray(array[start : start + rows])
        )

    def read(self, start: int, stop: int) -> np.ndarray:
        if not self._keeps and self._is_light and stop - start == 1:  # a probe, whose next frame is often in this chunk
            return self._block(start - start % self._rows)[start % self._rows][None].copy()
        if not self._keeps or start == stop:
            return np.asarray(self._array[start:stop])
        firsts = range(start - start % self._rows, stop, self._rows)
        with self._lock:
            return np.concatenate([self._block(first)[max(0, start - first) : stop - first] for first in firsts])


def _has_hole(array: zarr.Array) -> bool:
    """Whether a run of blank rows begins and ends just where chunks do. A robot's rest does not."""
    rows, chunk = array.shape[0], array.chunks[0]
    if chunk < HOLE_ROWS or array.nbytes > limits.BLOCK_BYTES:
        return False
    is_blank = (np.asarray(array[:]).reshape(rows, -1) == (array.fill_value or 0)).all(axis=1)
    runs = np.flatnonzero(np.diff(is_blank, prepend=False, append=False)).reshape(-1, 2)
    return not is_blank.all() and bool(((runs % chunk == 0) | (runs == rows)).all(axis=1).any())


def _member(group: zarr.Group, name: str) -> zarr.Array | zarr.Group | None:
    """Registers an image codec when zarr says that it lacks it, so that other data needs no imagecodecs."""
    try:
        return group.get(name)
    except ValueError as error:
        if not (codec := IMAGE_CODEC.search(str(error))):
            raise
        import_extra("imagecodecs.numcodecs", "umi").register_codecs([codec[0]], verbose=False)
        return group.get(name)


def _members(
    group: zarr.Group, path: Path, seen: list[str], prefix: str = ""
) -> Iterator[tuple[str, zarr.Array | None]]:
    """None for what is neither array nor group. One at a time: zarr's own walk prints tracebacks if several fail."""

    async def entries() -> list[str]:
        return [name async for name in group.store.list_dir(group.path)]

    names = [name for name in sorted(sync(entries())) if name and not name.startswith(".") and name != "zarr.json"]
    seen += names
    limits.check_limit(path, len(seen), limits.MAX_KEYS, "keys")
    for name in names:
        member = _member(group, name)
        if isinstance(member, zarr.Group):
            yield from _members(member, path, seen, f"{prefix}{name}/")
        else:
            yield prefix + name, member


def _open_store(path: Path, problems: list[Problem]) -> tuple[Store, str]:
    """The store, and the path of the dataset's group in it."""
    if path.is_dir():
        if not any((path / marker).exists() for marker in GROUP_MARKERS):
            inside = sorted([*path.glob("*.zarr"), *path.glob("*.zarr.zip")])
            hint = "It has no .zgroup or zarr.json: copy it again, hidden files included."
            hint = f"Did you mean {inside[0]}?" if inside else hint
            raise UserError(f"{path} is not a zarr replay buffer. {hint}")
        # Absolute, since zarr lists keys wrongly under a short relative path such as `data`.
        return LocalStore(path.absolute(), read_only=True), ""
    if not is_zipfile(path):
        check_file(path)
        raise UserError(f"{path} is neither a zarr folder nor a whole zip file. Check the path, or copy it again.")
    # Zipping a folder by hand puts the group one or more levels down.
    with ZipFile(path) as archive:
        for member in archive.infolist():
            limits.check_member(path, member, "If you trust the archive, unzip it.")
        members = [name.rpartition("/") for name in archive.namelist()]
    groups = {folder for folder, _, name in members if name in GROUP_MARKERS}
    roots = sorted(group for group in groups if not group or group.rpartition("/")[0] not in groups)
    require(roots, f"{path} holds no zarr group. If it is a dataset of another format, unzip it first.")
    require(len(roots) == 1, f"{path} holds {len(roots)} zarr groups where one is needed. Zip one dataset alone.")
    if any(name.endswith(".mp4") for _, _, name in members):
        problems.append(Problem(f"The videos in {path} are not read. To use them, unzip it and give the folder."))
    return ZipStore(path, mode="r"), roots[0]


def write_replay_buffer(path: Path, episodes: Iterable[Mapping[str, np.ndarray]], attributes: Mapping) -> None:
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
                    chunks = (max(1, min(4096, WRITTEN_CHUNK_BYTES // values[0].nbytes)), *values.shape[1:])
                    arrays[key] = data.create_array(key, shape=(0, *chunks[1:]), chunks=chunks, dtype=values.dtype)
                arrays[key].append(values)
            lengths.append(len(values))
        root.create_group("meta").create_array("episode_ends", data=np.cumsum(lengths, dtype=np.int64))
