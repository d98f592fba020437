"""Checks a zarr chunk before it is decompressed, since the codecs trust what it says of itself."""

import bz2
import lzma
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr
from numcodecs.abc import Codec
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import ShardingCodec

from diffpolicy.data import limits
from diffpolicy.utils.errors import require

BLOSC_HEADER_BYTES = 16
STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS + 16),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}


def with_checks(array: zarr.Array, subject: str) -> zarr.Array:
    """The same array, read through a check before each of its decompressors. What it declares is checked now."""
    chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
    limits.check_limit(subject, chunk_bytes, limits.BLOCK_BYTES, "bytes in one chunk")
    limits.check_limit(subject, array.nchunks, limits.MAX_FRAMES, "chunks")
    is_pickled = any("pickle" in type(codec).__name__.lower() for codec in [*array.filters, *array.compressors])
    require(not is_pickled, f"{subject} is pickled, and reading it could run code. Store numbers.")
    if array.shards:  # its index has an entry for each chunk, even past the array's end
        chunks = math.prod(array.shards) // math.prod(array.chunks)
        limits.check_limit(subject, 16 * chunks, limits.METADATA_BYTES, "bytes in a shard's index")
    stored: Any = array.metadata
    check = _Check(subject, chunk_bytes)
    if stored.zarr_format == 2:
        filters = [_Checked(codec, check) for codec in stored.filters] if stored.filters else None
        metadata = replace(stored, filters=filters, compressor=stored.compressor and _Checked(stored.compressor, check))
    else:
        metadata = replace(stored, codecs=_with_guards(stored.codecs, check))
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))


@dataclass(frozen=True)
class _Check:
    subject: str
    chunk_bytes: int

    def __call__(self, codec: object, chunk: Any) -> None:
        """Strings declare no size, so any chunk may be fairly large."""
        limit = max(2 * self.chunk_bytes, limits.LARGE_MEMBER_BYTES)
        size = _expanded_size(type(codec).__name__.lower().removesuffix("codec"), chunk, limit)
        limits.check_limit(f"A chunk of {self.subject}", size, limit, "bytes once expanded")


class _Checked(Codec):
    """Stands for a codec of zarr format 2."""

    codec_id = "checked"

    def __init__(self, codec: Any, check: _Check) -> None:
        self.codec, self.check = codec, check

    def decode(self, buf: Any, out: Any = None) -> Any:
        if self.codec.codec_id.startswith("imagecodecs_"):  # it refuses an image that does not fit into `out`
            return self.codec.decode(buf, out=np.empty(self.check.chunk_bytes, np.uint8).data)
        self.check(self.codec, buf)
        return self.codec.decode(buf)

    def encode(self, buf: Any) -> Any:
        return self.codec.encode(buf)


@dataclass(frozen=True)
class _Guard(BytesBytesCodec):
    """Follows a codec of zarr format 3, so that in decoding it sees each chunk first, even inside a shard."""

    codec: BytesBytesCodec
    check: _Check
    is_fixed_size = True

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        self.check(self.codec, chunk_data.as_numpy_array())
        return chunk_data

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        return input_byte_length


def _with_guards(codecs: Sequence[Any], check: _Check) -> list[Any]:
    guarded = []
    for codec in codecs:
        is_sharding = isinstance(codec, ShardingCodec)
        guarded.append(replace(codec, codecs=_with_guards(codec.codecs, check)) if is_sharding else codec)
        if isinstance(codec, BytesBytesCodec):
            guarded.append(_Guard(codec, check))
    return guarded


def _expanded_size(codec: str, stored: Any, limit: int) -> int:
    """By its header, or by decompressing it as far as `limit`. 0 for a codec that is no known compressor."""
    if codec not in ("blosc", "lz4", "zstd", *STREAMS):
        return 0
    chunk = memoryview(stored).cast("B")
    if codec == "blosc":  # it would decode whatever lies in memory past a cut chunk
        if len(chunk) < BLOSC_HEADER_BYTES or int.from_bytes(chunk[12:16], "little") > len(chunk):
            raise ValueError("a chunk is cut short")
        return int.from_bytes(chunk[4:8], "little")
    if codec == "lz4":
        return int.from_bytes(chunk[:4], "little")
    if codec == "zstd":  # RFC 8878, section 3.1.1.1
        flags = chunk[4]
        start = 5 + (not flags & 0x20) + (0, 1, 2, 4)[flags & 3]
        return int.from_bytes(chunk[start : start + (0, 2, 4, 8)[flags >> 6]], "little")
    return len(STREAMS[codec]().decompress(chunk, limit + 1))
