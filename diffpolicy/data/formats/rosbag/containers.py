"""The messages in an MCAP, sqlite or ROS 1 file, in the order that they were written.

The files are walked here, and not by `rosbags`' readers, since those need the index that a crash leaves unwritten.
"""

import bz2
import os
import sqlite3
import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from io import BytesIO
from pathlib import Path
from struct import unpack, unpack_from
from typing import BinaryIO, NamedTuple

from diffpolicy.data import limits
from diffpolicy.utils.errors import import_extra, require

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
ZSTD_FRAME = b"\x28\xb5\x2f\xfd"

Place = tuple[int, int]
"""Where reading can start, and the number of a record from there."""


class Channel(NamedTuple):
    topic: str
    type: str
    encoding: str


class Message(NamedTuple):
    channel: Channel
    arrival: int
    """When the recorder received it, in nanoseconds."""
    data: bytes
    place: Place


class Container:
    """A file that is cut off or damaged gives its messages up to there, and then raises."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._channels: dict[int, Channel] = {}

    def messages(self, start: int = 0) -> Generator[Message, None, None]:
        """A `start` other than 0 is that of a place which an earlier call gave."""
        raise NotImplementedError

    def _read(self, file: BinaryIO, count: int) -> bytes:
        """Fewer at the end of the file."""
        limits.check_limit(self.path, count, limits.BLOCK_BYTES, "bytes in one record")
        return file.read(count if isinstance(file, BytesIO) else min(count, os.fstat(file.fileno()).st_size))

    def _expand(self, data: bytes, codec: str, size: int) -> bytes:
        """As much as is there, and never more than the declared `size`."""
        if codec in ("", "none"):
            return data
        limits.check_expansion(f"A chunk of {self.path}", size, len(data), "Record with smaller chunks.")
        require(codec in ("zstd", "lz4", "bz2"), f"{self.path} is compressed with '{codec:.20}'. Use zstd or lz4.")
        if codec == "lz4":
            return import_extra("lz4.frame", "ros").LZ4FrameDecompressor().decompress(data, size)
        decompressor = bz2.BZ2Decompressor if codec == "bz2" else import_extra(ZSTD, "ros").ZstdDecompressor
        return decompressor().decompress(data, size)

    def _payload(self, data: bytes) -> bytes:
        """rosbag2 can compress each message by itself."""
        return self._expand(data, "zstd", limits.LARGE_MEMBER_BYTES) if data.startswith(ZSTD_FRAME) else data


class Mcap(Container):
    MAGIC = b"\x89MCAP0\r\n"
    FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, DATA_END = 2, 3, 4, 5, 6, 15

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._types: dict[int, str] = {}

    def messages(self, start: int = 0) -> Generator[Message, None, None]:
        with self.path.open("rb") as file:
            require(file.read(len(self.MAGIC)) == self.MAGIC, f"{self.path} is no MCAP file. Copy it again.")
            file.seek(start or len(self.MAGIC))
            while True:
                block, head = file.tell(), _whole(file.read(9), 9)
                opcode, length = unpack("<BQ", head)
                if opcode in (self.FOOTER, self.DATA_END):
                    return
                if opcode == self.CHUNK:
                    yield from self._records(self._chunk(self._read(file, length), length), block)
                elif opcode in (self.SCHEMA, self.CHANNEL, self.MESSAGE):
                    yield from self._records(head + self._read(file, length), block)
                elif opcode:
                    file.seek(length, os.SEEK_CUR)
                else:
                    raise EOFError("the rest is zeros")

    def _chunk(self, body: bytes, length: int) -> bytes:
        size, checksum = unpack_from("<QI", body, 16)
        codec, position = _string(body, 28)
        records = self._expand(body[position + 8 :], codec, size)[:size]
        if len(body) == length and (len(records) != size or checksum not in (0, zlib.crc32(records))):
            raise ValueError("a chunk does not match its size or checksum")
        return records

    def _records(self, data: bytes, block: int) -> Iterator[Message]:
        position = 0
        while position < len(data):
            opcode, length = unpack_from("<BQ", data, position)
            place, position = (block, position), position + 9 + length
            body = _whole(data[position - length : position], length)
            if opcode == self.MESSAGE:
                channel, _, arrival = unpack_from("<HIQ", body)
                yield Message(self._channels[channel], arrival, self._payload(body[22:]), place)
            elif opcode == self.SCHEMA:
                self._types[unpack_from("<H", body)[0]] = _string(body, 2)[0]
            elif opcode == self.CHANNEL:
                (number, schema), (topic, end) = unpack_from("<HH", body), _string(body, 4)
                self._channels[number] = Channel(topic, self._types.get(schema, ""), _string(body, end)[0])


class Ros1(Container):
    MAGIC = b"#ROSBAG V2.0\n"
    MESSAGE, CHUNK, CONNECTION = b"\2", b"\5", b"\7"

    def messages(self, start: int = 0) -> Generator[Message, None, None]:
        with self.path.open("rb") as file:
            require(file.read(len(self.MAGIC)) == self.MAGIC, f"{self.path} is no ROS 1 bag. Copy it again.")
            size, index = self.path.stat().st_size, int.from_bytes(self._record(file)[0]["index_pos"], "little")
            file.seek(start or file.tell())
            while (block := file.tell()) < size:
                fields, data = self._record(file)
                if fields["op"] != self.CHUNK:
                    yield from self._message(fields, data, (block, 0))
                chunk = BytesIO(data if fields["op"] == self.CHUNK else b"")
                while (position := chunk.tell()) < len(chunk.getbuffer()):
                    yield from self._message(*self._record(chunk), (block, position))
        if not 0 < index < size:
            raise EOFError("it was not closed")

    def _record(self, file: BinaryIO) -> tuple[dict[str, bytes], bytes]:
        """The records in an uncompressed chunk are left to follow it, since the last chunk declares no length."""
        fields = _fields(_whole(self._read(file, length := _length(file)), length))
        length = _length(file)
        if fields["op"] != self.CHUNK:
            return fields, _whole(self._read(file, length), length)
        if fields["compression"] == b"none":
            return fields, b""
        size = int.from_bytes(fields["size"], "little") or limits.LARGE_MEMBER_BYTES
        return fields, self._expand(self._read(file, length or size), fields["compression"].decode(), size)

    def _message(self, fields: dict[str, bytes], data: bytes, place: Place) -> Iterator[Message]:
        if fields["op"] == self.CONNECTION:
            channel = Channel(fields["topic"].decode(), _fields(data)["type"].decode(), "ros1")
            self._channels[int.from_bytes(fields["conn"], "little")] = channel
        elif fields["op"] == self.MESSAGE:
            seconds, nanoseconds = unpack("<II", fields["time"])
            channel = self._channels[int.from_bytes(fields["conn"], "little")]
            yield Message(channel, seconds * 10**9 + nanoseconds, data, place)


class Sqlite(Container):
    def messages(self, start: int = 0) -> Generator[Message, None, None]:
        # A crash may leave the newest messages in a log. Reading it without locks creates no file beside the bag.
        has_log = (log := self.path.with_name(f"{self.path.name}-wal")).exists() and log.stat().st_size
        mode = f"mode=ro&vfs={'win32' if os.name == 'nt' else 'unix'}-none" if has_log else "immutable=1"
        with closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?{mode}", uri=True)) as database:
            database.execute("PRAGMA locking_mode=EXCLUSIVE")
            database.execute("PRAGMA writable_schema=ON")  # or a file that is shorter than it says does not open
            topics = database.execute("SELECT id, name, type, serialization_format FROM topics")
            channels = {number: Channel(*map(str, rest)) for number, *rest in topics}
            query = "SELECT id, topic_id, timestamp, CAST(data AS BLOB) FROM messages WHERE id >= ? ORDER BY id"
            for row, topic, arrival, data in database.execute(query, (start,)):
                yield Message(channels[topic], int(arrival or 0), self._payload(data or b""), (row, 0))


CONTAINERS: dict[str, type[Container]] = {".mcap": Mcap, ".db3": Sqlite, ".bag": Ros1, ".bag.active": Ros1}


def _whole(data: bytes, length: int) -> bytes:
    if len(data) < length:
        raise EOFError("it ends in the middle of a record")
    return data


def _length(file: BinaryIO) -> int:
    return int.from_bytes(_whole(file.read(4), 4), "little")


def _string(data: bytes, position: int) -> tuple[str, int]:
    """With the position after it."""
    end = position + 4 + unpack_from("<I", data, position)[0]
    return data[position + 4 : end].decode(), end


def _fields(header: bytes) -> dict[str, bytes]:
    fields, file = {}, BytesIO(header)
    while file.tell() < len(header):
        name, _, value = file.read(_length(file)).partition(b"=")
        fields[name.decode()] = value
    return fields
