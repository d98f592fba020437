"""The arrays of an HDF5 group, as columns."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.columns import Column, sentence_column
from diffpolicy.data.io.hdf5_heap import HeapCheckingFile
from diffpolicy.data.io.image_files import decode_pictures, describe_picture, is_picture
from diffpolicy.data.io.read_errors import check_file, reading
from diffpolicy.data.keys import TEXT, KeyInfo
from diffpolicy.utils.errors import UserError, import_extra, require

SUFFIXES = (".hdf5", ".h5", ".hdf")
SIGNATURE = b"\x89HDF\r\n\x1a\n"
DEEPEST_NESTING = 8
LANGUAGE = ("lang", "language", "language_instruction", "language_raw", "instruction", "task_description")
"""The names under which an episode's sentence is found."""

Cells = Callable[[int, int], np.ndarray]


@cache
def h5py() -> Any:
    with suppress(ImportError):
        import_module("hdf5plugin")  # registers further compression filters
    return import_extra("h5py", "hdf5")


def is_hdf5(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES and not path.is_dir():
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE


@contextmanager
def opened(path: Path, for_strings: bool = False) -> Iterator[Any]:
    """Values of varying length must be read `for_strings`, which is slower and follows no links to other files."""
    check_file(path)
    advice = "It is damaged, incomplete or still being written: copy it again."
    with (
        reading(path, advice),
        HeapCheckingFile(path) if for_strings else nullcontext(path) as content,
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
    """Whether the file is robomimic's kind, with many episodes under `data`, and not one episode."""
    with opened(path) as file:
        return isinstance(file.get("data"), h5py().Group) and not any(name in file for name in ("action", "actions"))


def natural_order(name: object) -> list[str]:
    """Sorts demo_2 before demo_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(name))]


def text_of(value: object) -> str:
    """An attribute or a cell as text, however it was stored; empty if it is none."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value if isinstance(value, str) else ""


def columns_of(group: Any, sentence: str = "", opencv_order: bool = False) -> dict[str, Column | str]:
    """Every array below `group`, by its path from there, and the episode's sentence as `task`.

    With `opencv_order`, compressed pictures get the channel order that OpenCV would decode them to.
    """
    columns: dict[str, Column | str] = {}
    sentences = [sentence, *map(text_of, attributes(group, *LANGUAGE).values())]
    for count, (key, array) in enumerate(_arrays_in(group), 1):
        limits.check_limit(f"{group.name} in {group.file.filename}", count, limits.MAX_KEYS, "arrays and groups")
        try:
            with reading(f"{key} in {group.file.filename}"):
                require(array is not None, f"{key} in {group.file.filename} is damaged, or links to a missing file.")
                if isinstance(array, h5py().Dataset):
                    _check(array)
                    if key in (*LANGUAGE, "task") and array.size == 1 and h5py().check_string_dtype(array.dtype):
                        sentences.append(text_of(values_of(array)))
                    else:
                        columns[key] = _column(array, opencv_order)
        except UserError as error:
            columns[key] = str(error)
    actions = columns.get("actions") or columns.get("action")
    if any(sentences) and isinstance(actions, Column) and actions.length <= limits.MAX_EPISODE_FRAMES:
        columns.setdefault("task", sentence_column(next(filter(None, sentences)), actions.length))
    return columns


def _arrays_in(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Groups come too, so that counting stops a loop of links."""
    for name in group:
        key, member = prefix + text_of(name), group.get(name)
        yield key, member
        if isinstance(member, h5py().Group) and prefix.count("/") < DEEPEST_NESTING:
            yield from _arrays_in(member, f"{key}/")


def _check(array: Any) -> None:
    subject = f"{array.name} in {array.file.filename}"
    require(not array.external, f"{subject} keeps its values in a raw file elsewhere. Store them in the HDF5 file.")
    limits.check_array(subject, 1, KeyInfo((array.shape or ())[1:], array.dtype))
    if array.chunks:
        limits.check_limit(
            subject, math.prod(array.chunks) * array.dtype.itemsize, limits.BLOCK_BYTES, "bytes in one chunk"
        )
        pipeline = array.id.get_create_plist()
        for code, *_ in map(pipeline.get_filter, range(pipeline.get_nfilters())):
            require(
                h5py().h5z.filter_avail(code),
                f"{subject} is compressed with filter {code}, which h5py lacks. Run: pip install hdf5plugin",
            )


def _column(array: Any, opencv_order: bool) -> Column | str:
    if not array.shape:
        return "It is a single value, not one per frame."
    path, name, length = Path(array.file.filename), array.name, array.shape[0]
    info = KeyInfo(array.shape[1:], array.dtype.newbyteorder("=") if array.dtype.kind in "iuf" else array.dtype)
    dtype = array.dtype

    def cells(start: int, stop: int) -> np.ndarray:
        return _read(path, name, dtype, slice(start, stop))

    read: Cells = cells
    may_be_pictures = (array.ndim, array.dtype) == (2, np.uint8) or (array.ndim == 1 and array.dtype.kind in "OSV")
    if length and may_be_pictures and is_picture(first := _bytes_of(values_of(array, 0))):
        info = describe_picture(first, f"{name} of {path}")
        read = partial(_read_pictures, cells, f"{name} of {path}", opencv_order)
    elif h5py().check_string_dtype(array.dtype) and math.prod(info.shape) == 1:
        info, read = TEXT, partial(_read_text, cells)
    remark = ""
    if array.size and not array.is_virtual and not array.id.get_storage_size():
        remark = f"{path} has room for it but no values, so it reads as {array.fillvalue}. Was the recording cut off?"
    return Column(info, length, read, [path], name, remark)


def _bytes_of(cell: Any) -> bytes:
    return cell if isinstance(cell, bytes) else cell.tobytes() if isinstance(cell, np.ndarray | np.void) else b""


def _read(path: Path, name: str, dtype: np.dtype, rows: object) -> Any:
    # Opening costs a fraction of a millisecond, and a dataset may have more files than a process may hold open.
    with opened(path, for_strings=dtype.hasobject) as file:
        return file[name][rows]


def _read_text(cells: Cells, start: int, stop: int) -> np.ndarray:
    return np.array([text_of(cell) for cell in cells(start, stop)], str)


def _read_pictures(cells: Cells, where: str, opencv_order: bool, start: int, stop: int) -> np.ndarray:
    frames = decode_pictures([_bytes_of(cell) for cell in cells(start, stop)], where)
    return np.ascontiguousarray(frames[..., ::-1]) if opencv_order else frames
