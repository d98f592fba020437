"""The arrays of an `.npz` file, as columns. `np.savez` and `np.savez_compressed` write them."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Lock
from typing import IO
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy

from diffpolicy.data import limits
from diffpolicy.data.columns import SINGLE_VALUE, Column, Columns, as_described, describe, sentence_column, text_of
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.data.problems import Problem, attempt, check_file, reading
from diffpolicy.data.source import RATE_NAMES
from diffpolicy.utils.errors import require

# NumPy parses a header with `ast`, which early releases of Python 3.11 and 3.12 can fail to do in two threads at once.
_PARSING = Lock()


def columns_in(path: Path) -> Columns:
    """Of an `.npy` file, its one array."""
    check_file(path)
    if path.suffix == ".npy":
        found = {path.stem: attempt(_open_array, path, path.name, partial(path.open, "rb"))}
    else:
        with reading(path), ZipFile(path) as archive:
            limits.check_limit(path, len(archive.filelist), limits.MAX_KEYS, "keys")
        found = {m.filename.removesuffix(".npy"): attempt(_open_member, path, m) for m in archive.filelist}
    return {key: sentence_column(v, found) if isinstance(v, str) else v for key, v in sorted(found.items())}


def _open_member(path: Path, member: ZipInfo) -> Column | Problem | str:
    if member.compress_type != ZIP_STORED:
        limits.check_member(path, member, "Save it with np.savez, uncompressed.")

    def open_file() -> IO[bytes]:
        with ZipFile(path) as archive:  # the member keeps the file open
            return archive.open(member)

    return _open_array(path, member.filename, open_file)


def _open_array(path: Path, name: str, open_file: Callable[[], IO[bytes]]) -> Column | Problem | str:
    """Reads only the header; a single string is returned as it is."""
    subject = f"{name} in {path}"
    with reading(subject), open_file() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        with _PARSING:
            shape, is_fortran, dtype = read_header(file)
        require(not dtype.hasobject, f"{subject} is pickled, and reading it could run code. Store plain numbers.")
        offset, frame_bytes, info = file.tell(), math.prod(shape[1:]) * dtype.itemsize, describe(shape, dtype)
        limits.check_limit(subject, frame_bytes, limits.FRAME_BYTES, "bytes in one frame")
        if not shape and (SUCCESS.fullmatch(key := name.removesuffix(".npy")) or key in RATE_NAMES):
            shape = (1,)
        if not shape:
            return text_of(np.frombuffer(file.read(frame_bytes), dtype)) if dtype.kind in "SU" else SINGLE_VALUE
    if is_fortran:  # its frames are interleaved, so each read takes all of it
        limits.check_limit(subject, shape[0] * frame_bytes, limits.BLOCK_BYTES, "bytes in Fortran order")

    def read(start: int, stop: int) -> np.ndarray:
        with reading(subject), open_file() as file:
            if is_fortran:
                file.seek(offset)
                values = np.frombuffer(file.read(shape[0] * frame_bytes), dtype).reshape(shape, order="F")
                return as_described(values[start:stop].copy(), info)
            file.seek(offset + start * frame_bytes)
            values = np.frombuffer(bytearray(file.read((stop - start) * frame_bytes)), dtype)
            return as_described(values.reshape(stop - start, *shape[1:]), info)

    return Column(info, shape[0], read, [path], name)
