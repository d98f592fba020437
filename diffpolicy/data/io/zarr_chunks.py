"""Checks a zarr chunk before it is decompressed, since the codecs trust what it says of itself."""

import bz2
import lzma
import zlib
from collections.abc import Callable
from typing import Any

from zarr.abc.store import Store
from zarr.storage import WrapperStore

from diffpolicy.data import limits

BLOSC_HEADER_BYTES = 16
STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS + 16),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}


class CheckedStore(WrapperStore[Store]):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._arrays: dict[str, tuple[str, int]] = {}

    def watch(self, array_path: str, codec: object, chunk_bytes: int) -> None:
        """Check this array's chunks from now on. Strings declare no size, so any chunk may be fairly large."""
        name = type(codec).__name__.lower().removesuffix("codec")
        self._arrays = self._arrays | {f"{array_path}/": (name, max(2 * chunk_bytes, limits.LARGE_MEMBER_BYTES))}

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        chunk = await super().get(key, prototype, byte_range)
        for prefix, (codec, limit) in self._arrays.items():
            if chunk is not None and key.startswith(prefix):
                size = _expanded_size(key, codec, chunk.as_numpy_array().data, limit)
                limits.check_limit(f"{key} in {self._store}", size, limit, "bytes once expanded")
        return chunk


def _expanded_size(key: str, codec: str, chunk: memoryview, limit: int) -> int:
    """By its header, or by decompressing it as far as `limit`. 0 if the codec offers neither."""
    if codec == "blosc":  # it would decode whatever lies in memory past a cut chunk
        if len(chunk) < BLOSC_HEADER_BYTES or int.from_bytes(chunk[12:16], "little") > len(chunk):
            raise ValueError(f"{key} is cut short")
        return int.from_bytes(chunk[4:8], "little")
    if codec == "lz4":
        return int.from_bytes(chunk[:4], "little")
    if codec == "zstd" and len(chunk) > 4:  # RFC 8878, section 3.1.1.1
        flags = chunk[4]
        start = 5 + (not flags & 0x20) + (0, 1, 2, 4)[flags & 3]
        return int.from_bytes(chunk[start : start + (0, 2, 4, 8)[flags >> 6]], "little")
    return len(STREAMS[codec]().decompress(chunk, limit + 1)) if codec in STREAMS else 0
