"""The arrays of an HDF5 group, as columns."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.columns import (
    SINGLE_VALUE,
    Column,
    Columns,
    Found,
    array_column,
    describe,
    sentence_column,
    text_of,
)
from diffpolicy.data.io.episode_files import natural_order
from diffpolicy.data.io.image_files import decode_images, describe_image, is_image
from diffpolicy.data.keys import TEXT, KeyInfo
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.data.problems import Cause, DataError, Problem, attempt, check_file, reading
from diffpolicy.data.selection import ACTION_NAMES
from diffpolicy.data.source import RATE_NAMES
from diffpolicy.utils.errors import import_extra, require
from diffpolicy.utils.files import starts_with

SUFFIXES = (".hdf5", ".h5", ".hdf")
SIGNATURE = b"\x89HDF\r\n\x1a\n"
MAX_NESTING = 8
LANGUAGE = ("lang", "language", "language_instruction", "language_raw", "instruction", "task_description")
"""The names under which an episode's sentence is found."""

HEAP_SIGNATURE, HEAP_HEADER_BYTES = b"GCOL\x01", 16


@cache
def h5py() -> Any:
    with suppress(ImportError):
        import_module("hdf5plugin")  # registers further compression filters
    return import_extra("h5py", "hdf5")


def is_hdf5(path: Path) -> bool:
    return (path.suffix.lower() in SUFFIXES and not path.is_dir()) or starts_with(path, SIGNATURE)


@contextmanager
def opened(path: Path, for_strings: bool = False) -> Iterator[Any]:
    """Values of varying length must be read `for_strings`, which is slower and follows no links to other files."""
    check_file(path)
    advice = "It is damaged, incomplete or still being written: copy it again."
    with (
        reading(path, advice),
        _HeapCheckingFile(path) if for_strings else nullcontext(path) as content,
        h5py().File(content, "r") as file,
    ):
        yield file


def attributes(node: Any, *names: str) -> dict[str, Any]:
    """Those of these attributes that a group has."""
    if not (present := [name for name in names if name in node.attrs]):
        return {}
    with opened(Path(node.file.filename), for_strings=True) as file:
        return {name: file[node.name].attrs[name] for name in present}


def values_of(array: Any, rows: object = ()) -> Any:
    return _read(Path(array.file.filename), array.name, array.dtype, rows) if array.dtype.hasobject else array[rows]


def holds_demos(path: Path) -> bool:
    """Whether the file is robomimic's kind, with its demos under `data`."""
    with opened(path) as file:
        if not isinstance(data := file.get("data"), h5py().Group) or any(name in file for name in ACTION_NAMES):
            return False
        return "env_args" in data.attrs or not len(data) or any(name.startswith("demo_") for name in map(text_of, data))


def open_groups(parent: Any, columns_in: Callable[[Any], Columns], names: Sequence[str] = ()) -> Found:
    """An episode for each group in `parent`, or in `names`."""
    limits.check_limit(parent.file.filename, len(parent), limits.MAX_EPISODES, "episodes")

    def open_group(name: str) -> Columns:
        where = f"{parent.name}/{text_of(name)} in {parent.file.filename}".lstrip("/")
        with reading(where):
            require(isinstance(group := parent[name], h5py().Group), f"{where} is no group of arrays.")
            return columns_in(group)

    return {text_of(name): attempt(open_group, name) for name in names or sorted(parent, key=natural_order)}


def columns_of(group: Any, sentence: str = "", opencv_order: bool = False) -> Columns:
    """Every array below `group`, by its path from there, and the episode's sentence as `task`.

    With `opencv_order`, compressed images get the channel order that OpenCV would decode them to.
    """
    sentences = [sentence, *map(text_of, attributes(group, *LANGUAGE).values())]
    columns: Columns = {key: array_column(np.ravel(outcome)) for key, outcome in attributes(group, "success").items()}
    for count, (key, array) in enumerate(_arrays_in(group), 1):
        limits.check_limit(f"{group.name} in {group.file.filename}", count, limits.MAX_KEYS, "arrays and groups")
        if array is not None and not isinstance(array, h5py().Dataset):
            continue
        found = attempt(_open_array, array, key, group.file.filename, opencv_order)
        if isinstance(found, str):
            sentences.append(found)
        else:
            columns[key] = found
    if any(sentences):
        columns.setdefault("task", sentence_column(next(filter(None, sentences)), columns))
    return columns


def _open_array(array: Any, key: str, file: str, opencv_order: bool) -> Column | Problem | str:
    """The episode's sentence is returned as it is."""
    with reading(f"{key} in {file}"):
        require(array is not None, f"{key} in {file} is damaged, or links to a missing file.")
        _check(array)
        if key in (*LANGUAGE, "task") and array.size == 1 and h5py().check_string_dtype(array.dtype):
            return text_of(values_of(array))
        if (SUCCESS.fullmatch(key) or key in RATE_NAMES) and array.shape == ():
            return array_column(np.ravel(values_of(array)))
        return _column(array, opencv_order) if array.shape else SINGLE_VALUE


def _arrays_in(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Groups come too, so that counting stops a loop of links."""
    for name in group:
        key, member = prefix + text_of(name), group.get(name)
        yield key, member
        if isinstance(member, h5py().Group) and prefix.count("/") < MAX_NESTING:
            yield from _arrays_in(member, f"{key}/")


def _check(array: Any) -> None:
    subject = f"{array.name} in {array.file.filename}"
    require(not array.external, f"{subject} keeps its values in a raw file elsewhere. Store them in the HDF5 file.")
    try:
        dtype = array.dtype
    except TypeError as error:
        raise DataError(f"{subject} has a type that NumPy lacks ({error}). Store plain numbers.") from error
    limits.check_array(subject, 1, KeyInfo((array.shape or ())[1:], dtype))
    if array.chunks:
        chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
        limits.check_limit(subject, chunk_bytes, limits.BLOCK_BYTES, "bytes in one chunk")
        # A chunk that is stored in far more bytes than it declares would expand into yet more.
        chunks = math.prod(-(-size // side) for size, side in zip(array.shape, array.chunks, strict=True))
        limits.check_limit(subject, array.id.get_storage_size(), chunks * (4 * chunk_bytes + 4096), "stored bytes")
        pipeline = array.id.get_create_plist()
        for code, *_ in map(pipeline.get_filter, range(pipeline.get_nfilters())):
            if not h5py().h5z.filter_avail(code):
                raise DataError(f"{subject} needs filter {code}. Run: pip install hdf5plugin", Cause.UNREADABLE)


def _column(array: Any, opencv_order: bool) -> Column:
    path, name, dtype, length = Path(array.file.filename), array.name, array.dtype, array.shape[0]
    info, problem = describe(array.shape, dtype), None
    if array.size and not array.is_virtual and not array.id.get_storage_size():
        found = f"{path} declares it but stores no values, so it reads as {array.fillvalue}."
        problem = Problem(f"{found} Was the recording cut off?", Cause.NOT_RECORDED)
    column = Column(info, length, lambda a, b: _read(path, name, dtype, slice(a, b)), [path], name, problem)
    may_be_images = (array.ndim, dtype) == (2, np.uint8) or (array.ndim == 1 and dtype.kind in "OSV")
    if length and may_be_images and is_image(first := _bytes_of(values_of(array, 0))):
        where = f"{name} of {path}"
        return column.map(partial(_decode, where=where, opencv_order=opencv_order), describe_image(first, where))
    if h5py().check_string_dtype(dtype) and math.prod(array.shape[1:]) == 1:
        return column.map(lambda cells: np.array([text_of(cell) for cell in cells], str), TEXT)
    return column


def _bytes_of(cell: Any) -> bytes:
    return cell if isinstance(cell, bytes) else cell.tobytes() if isinstance(cell, np.ndarray | np.void) else b""


def _read(path: Path, name: str, dtype: np.dtype, rows: object) -> Any:
    # Opening costs a fraction of a millisecond, and a dataset may have more files than a process may hold open.
    with opened(path, for_strings=dtype.hasobject) as file:
        return file[name][rows]


def _decode(cells: np.ndarray, where: str, opencv_order: bool) -> np.ndarray:
    frames = decode_images([_bytes_of(cell) for cell in cells], where)
    return np.ascontiguousarray(frames[..., ::-1]) if opencv_order else frames


class _HeapCheckingFile(io.FileIO):
    """A file for h5py to read through, which walks each heap before the library does.

    Heaps hold strings and other values of varying length, and the library loops for ever on a damaged one.
    """

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        if bytes(memoryview(buffer)[: len(HEAP_SIGNATURE)]) == HEAP_SIGNATURE:
            self._check_heap(start)
            self.seek(start + count)
        return count

    def _check_heap(self, start: int) -> None:
        end, position = start + self._header(start)[1], start + HEAP_HEADER_BYTES
        while position + HEAP_HEADER_BYTES <= end:
            number, size = self._header(position)
            step = HEAP_HEADER_BYTES + -(-size // 8) * 8 if number else size  # object 0 is the free space
            if not 0 < step <= end - position:
                raise OSError(f"the heap at byte {start} is broken")
            position += step

    def _header(self, position: int) -> tuple[int, int]:
        self.seek(position)
        header = self.read(HEAP_HEADER_BYTES) or b""
        return int.from_bytes(header[:2], "little"), int.from_bytes(header[8:], "little")
