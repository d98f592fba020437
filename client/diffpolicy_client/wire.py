"""openpi's messages: msgpack maps, in which a NumPy array is itself a map with binary keys."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sized
from typing import Any

import msgpack
import numpy as np

MAX_ITEMS = 100_000  # in lists and maps, where a byte on the wire can become a hundred in memory
PLAIN_DTYPE = re.compile(r"[<>|=]?[biufSUmM]\d+(\[\w+\])?")  # no objects, which would be pointers


def pack(message: Mapping[str, Any]) -> bytes:
    return msgpack.packb(dict(message), default=_as_map)


def unpack(data: bytes) -> dict[str, Any]:
    """Raises ValueError for anything but a well-formed message. Arrays are read-only."""
    items = 0

    def count(container: Sized) -> Sized:
        nonlocal items
        items += len(container)
        if items > MAX_ITEMS:
            raise ValueError(f"over {MAX_ITEMS:,} items in lists and maps; send large values as arrays")
        return container

    try:
        message = msgpack.unpackb(
            data, object_hook=count, list_hook=count, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS
        )
    except (ValueError, OverflowError, msgpack.UnpackException) as error:
        cause = str(error) or type(error).__name__
        raise ValueError(f"The message is not one readable msgpack map ({cause}).") from None
    if not isinstance(message, dict):
        raise ValueError(f"The message must be a map from keys to arrays, not of type {type(message).__name__}.")
    for key, value in message.items():
        try:
            message[key] = _with_arrays(value)
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise ValueError(f"{key!r:.100} is not a well-formed array: {cause:.200}.") from None
    return message


def _as_map(value: Any) -> dict[bytes, Any]:
    if not isinstance(value, (np.ndarray, np.generic)):
        raise TypeError(f"Cannot send {value!r:.60}. Give NumPy arrays, numbers or text.")
    dtype = _plain(value.dtype.str).str
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": dtype}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": dtype, b"shape": value.shape}


def _with_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_arrays(item) for item in value]
    if not isinstance(value, dict):
        return value
    if b"__ndarray__" in value:
        return np.frombuffer(value[b"data"], _plain(value[b"dtype"])).reshape(tuple(value[b"shape"]))
    if b"__npgeneric__" in value:
        dtype = _plain(value[b"dtype"])
        return value[b"data"] if dtype.kind in "SU" else dtype.type(value[b"data"])
    return {key: _with_arrays(item) for key, item in value.items()}


def _plain(dtype: object) -> np.dtype:
    if not (isinstance(dtype, str) and PLAIN_DTYPE.fullmatch(dtype)):
        raise ValueError(f"dtype {dtype!r:.40} is not that of real numbers or text, such as '<f4'")
    return np.dtype(dtype)
