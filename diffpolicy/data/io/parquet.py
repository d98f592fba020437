"""Columns of a parquet file, streamed so that a file of images is never in memory whole."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.columns import Column, describe
from diffpolicy.data.io.cursors import CursorPool
from diffpolicy.data.io.image_files import decode_images, describe_image, is_image
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Problem, attempt, check_file, reading
from diffpolicy.utils.errors import UserError, import_extra, require
from diffpolicy.utils.parallel import THREADS

BATCH_BYTES = 4 << 20
PROBED_ROWS = 4
OPAQUE = KeyInfo((), np.dtype(object))


def pyarrow() -> Any:
    import_extra("pyarrow.parquet", "lerobot")
    return import_extra("pyarrow", "lerobot")


def read_records(path: Path) -> list[dict[str, Any]]:
    """A small table's rows, less the statistics, which are most of its bulk."""
    check_file(path)
    with reading(path), _open(path) as file:
        limits.check_limit(path, file.metadata.num_rows, limits.MAX_EPISODES, "rows")
        names = [name for name in file.schema_arrow.names if not name.startswith("stats")]
        return file.read(names, use_threads=False).to_pylist()


class Table:
    """`infos` has each column's description, or the reason why it has none. Images may be files under `root`."""

    def __init__(self, path: Path, root: Path) -> None:
        self.path, self._root = path, root
        self._image_columns: set[str] = set()
        self._linked_folders: dict[str, Path] = {}
        check_file(path)
        with reading(path), _open(path) as file:
            self.metadata = file.metadata
            groups = [self.metadata.row_group(group) for group in range(self.metadata.num_row_groups)]
            self.group_starts = np.cumsum([0, *(group.num_rows for group in groups)])
            self.rows = int(self.group_starts[-1])
            require(self.rows > 0, f"{path} has no rows. Copy it again.")
            limits.check_limit(path, self.rows, limits.MAX_TABLE_ROWS, "rows")
            limits.check_limit(path, self.metadata.num_columns, limits.MAX_KEYS, "columns")
            self.infos = {name: attempt(self._describe, file, name) for name in file.schema_arrow.names}

    def column(self, name: str, rows: np.ndarray) -> Column | Problem:
        info = self.infos[name]
        if isinstance(info, Problem):
            return info
        files = [self.path, *filter(None, [self._linked_folders.get(name)])]
        location = name, int(rows[0]), int(rows[-1])
        return Column(info, len(rows), lambda start, stop: self.read(name, rows[start:stop]), files, location)

    def scalars(self, name: str) -> np.ndarray | None:
        """All of a column that has one number a row; None if there is no such column."""
        info = self.infos.get(name)
        if not isinstance(info, KeyInfo) or info.kind != "vector" or math.prod(info.shape) != 1:
            return None
        return self.read(name, np.arange(self.rows)).reshape(-1)

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        info, order = self.infos[name], np.argsort(rows)
        assert isinstance(info, KeyInfo)
        cursors = _vector_cursors if info.kind in ("vector", "text") else _image_cursors
        create = partial(_Cursor, self, name, min(1 << 16, max(1, BATCH_BYTES // max(1, limits.frame_bytes(info)))))
        has_more = rows.max() < self.rows - 1
        with reading(f"'{name}' in {self.path}"):
            with cursors.borrow((self, name), rows.min(), create, has_more) as cursor:
                array = pyarrow().concat_arrays(list(cursor.take(rows[order])))
            if name in self._image_columns:
                values = decode_images([self._image_bytes(cell) for cell in array.to_pylist()], self.path)
            else:
                values = _to_numpy(array, f"'{name}' in {self.path}")
        return values if (np.diff(order) == 1).all() else values[np.argsort(order)]

    def _describe(self, file: Any, name: str) -> KeyInfo:
        with reading(subject := f"'{name}' in {self.path}"):
            lists = self._list_sizes(file, name)
            for _, count, stored_bytes in lists:
                limits.check_list_column(subject, count, limits.MAX_VALUES_PER_BYTE * stored_bytes)
            head = next(file.iter_batches(PROBED_ROWS, columns=[name], use_threads=False)).column(name)
            first = head.drop_null()[:1] if head.null_count < len(head) else head[:1]
            if first.type.num_fields and not hasattr(first.type, "value_type"):  # a struct or a map
                if "bytes" not in [first.type.field(n).name for n in range(first.type.num_fields)]:
                    return OPAQUE
            elif "binary" not in str(first.type) or not _is_image(first[0].as_py()):
                values = _to_numpy(first, subject)
                for rows, count, _ in lists:  # in a large row group, the other rows' bytes would hide a very wide one
                    limits.check_list_column(subject, count, 2 * rows * values.size)
                return describe(values.shape, values.dtype)
            self._image_columns.add(name)
            info = describe_image(self._image_bytes(cell := first[0].as_py()), self.path)
            if isinstance(cell, dict) and not cell["bytes"]:
                self._linked_folders[name] = self._root / PurePosixPath(cell["path"]).parts[0]
            return info

    def _list_sizes(self, file: Any, name: str) -> list[tuple[int, int, int]]:
        """The rows, the values and the stored bytes of a column of lists, in each row group."""
        leaves = [n for n, leaf in enumerate(file.schema) if leaf.max_repetition_level and _is_under(leaf.path, name)]
        if not leaves:
            return []
        file.scan_contents([name])  # raises on damaged metadata, for which `column` would abort the process
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        return [
            (g.num_rows, chunk.num_values, chunk.total_compressed_size)
            for g in groups
            for chunk in map(g.column, leaves)
        ]

    def _image_bytes(self, cell: bytes | dict[str, Any] | None) -> bytes:
        fields: dict[str, Any] = cell if isinstance(cell, dict) else {"bytes": cell}
        if fields["bytes"]:
            return fields["bytes"]
        name = PurePosixPath(fields.get("path") or "")
        require(
            name.parts and not name.is_absolute() and ".." not in name.parts,
            f"A row of {self.path} has no image, nor the path of one inside the dataset. Embed the images.",
        )
        check_file(self._root / name)
        limits.check_limit(self._root / name, (self._root / name).stat().st_size, limits.FRAME_BYTES, "bytes")
        return (self._root / name).read_bytes()


class _Cursor:
    def __init__(self, table: Table, name: str, batch_rows: int) -> None:
        self._table, self._name, self._batch_rows = table, name, batch_rows
        self._file = _open(table.path, table.metadata)
        self._batches: Iterator[Any] | None = None
        self._batch: Any = None
        self._start = self._stop = 0

    def reaches(self, position: int) -> bool:
        return self._start <= position and self._table.group_starts[self._group_of(position)] <= self._stop

    def close(self) -> None:
        self._batches = self._batch = None
        self._file.close()

    def take(self, rows: np.ndarray) -> Iterator[Any]:
        """These rows, in ascending order, as a few arrays."""
        while len(rows):
            if self._batches is None or not self.reaches(rows[0]):
                groups = range(self._group_of(rows[0]), len(self._table.group_starts) - 1)
                self._start = self._stop = self._table.group_starts[groups[0]]
                self._batches = self._file.iter_batches(self._batch_rows, groups, [self._name], use_threads=False)
            while self._stop <= rows[0]:
                batch = next(self._batches, None)
                if batch is None:
                    raise UserError(f"{self._table.path} has fewer rows than it declares. Copy it again.")
                self._batch = batch.column(self._name)
                self._start, self._stop = self._stop, self._stop + len(self._batch)
            here, rows = np.split(rows, [np.searchsorted(rows, self._stop)])
            yield self._batch.take(here - self._start)

    def _group_of(self, row: int) -> int:
        return int(np.searchsorted(self._table.group_starts, row, side="right")) - 1


_vector_cursors: CursorPool[_Cursor] = CursorPool(64)
_image_cursors: CursorPool[_Cursor] = CursorPool(THREADS + 2)


def _open(path: Path, metadata: Any = None) -> Any:
    return pyarrow().parquet.ParquetFile(
        str(path.absolute()), metadata=metadata, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True
    )


def _is_under(path: str, name: str) -> bool:
    """Of a list's leaf, such as `state.list.element`. A name may have dots of its own."""
    return path == name or path.startswith((f"{name}.list.", f"{name}.array", f"{name}.bag."))


def _is_image(cell: object) -> bool:
    return isinstance(cell, bytes) and is_image(cell)


def _to_numpy(array: Any, subject: str) -> np.ndarray:
    arrow, shape = pyarrow(), [len(array)]
    while True:
        if isinstance(array, arrow.ExtensionArray):
            array = array.storage
        elif isinstance(array, arrow.DictionaryArray):
            array = array.dictionary_decode()
        elif hasattr(array.type, "value_type"):  # a list of some sort
            widths = array.value_lengths().unique().to_pylist()
            require(
                len(widths) == 1 and widths[0] is not None,
                f"{subject} has empty rows, or rows of several widths. Store one width throughout, or leave "
                "the key out of data.obs_keys.",
            )
            shape.append(widths[0])
            array = array.flatten()
        else:
            break
    if "string" in str(array.type) and not array.type.num_fields:
        sentences = np.array([text or "" for text in array.to_pylist()], str)
        return sentences if len(sentences) == shape[0] else sentences.reshape(shape)
    # Among floats, nulls become NaN and are named later.
    require(not array.null_count or arrow.types.is_floating(array.type), f"{subject} has rows without a value.")
    return array.to_numpy(zero_copy_only=False, writable=True).reshape(shape)
