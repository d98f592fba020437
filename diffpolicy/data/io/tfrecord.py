"""TFRecord files of `tf.train.Example` messages, without TensorFlow."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from struct import unpack
from typing import Any

from diffpolicy.data import limits
from diffpolicy.data.problems import check_file, reading
from diffpolicy.utils.errors import import_extra

HEADER_BYTES, CHECKSUM_BYTES = 12, 4
# The wire format of tf.train.Example. A map is a repeated pair.
SCHEMA = {
    "Example": [("features", "Features", False)],
    "Features": [("feature", "Pair", True)],
    "Pair": [("key", "STRING", False), ("value", "Feature", False)],
    "Feature": [
        ("bytes_list", "BytesList", False),
        ("float_list", "FloatList", False),
        ("int64_list", "Int64List", False),
    ],
    "BytesList": [("value", "BYTES", True)],
    "FloatList": [("value", "FLOAT", True)],
    "Int64List": [("value", "INT64", True)],
}


def record_offsets(path: Path) -> Iterator[int]:
    """Raises where the file is cut off."""
    check_file(path)
    with reading(path), path.open("rb") as file:
        offset, size = 0, path.stat().st_size
        while offset < size:
            file.seek(offset)
            end = offset + HEADER_BYTES + _length(file.read(HEADER_BYTES), path) + CHECKSUM_BYTES
            if end > size:
                raise EOFError("it ends in the middle of a record")
            yield offset
            offset = end


def read_example(path: Path, offset: int) -> dict[str, Any]:
    """Each feature's sequence of bytes, floats or integers."""
    example = _example_type()()
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        data = file.read(_length(file.read(HEADER_BYTES), path))
        _check(data, file.read(CHECKSUM_BYTES))
        example.ParseFromString(data)
    lists = {pair.key: pair.value for pair in example.features.feature}
    return {key: each.bytes_list.value or each.float_list.value or each.int64_list.value for key, each in lists.items()}


def _length(header: bytes, path: Path) -> int:
    _check(header[:8], header[8:])
    (length,) = unpack("<Q", header[:8])
    limits.check_limit(path, length, limits.BLOCK_BYTES, "bytes in one episode")
    return length


def _check(data: bytes, stored: bytes) -> None:
    """The checksum is stored rotated and offset."""
    crc = import_extra("google_crc32c", "rlds").value(data)
    if (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little") != stored:
        raise ValueError("a checksum does not match")


@cache
def _example_type() -> Any:
    descriptors, factory = (
        import_extra(f"google.protobuf.{name}", "rlds") for name in ("descriptor_pb2", "message_factory")
    )
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, type, repeats) in enumerate(fields, 1):
            kind = {"type": "TYPE_MESSAGE", "type_name": type} if type in SCHEMA else {"type": f"TYPE_{type}"}
            message.field.add(
                name=field, number=number, label="LABEL_REPEATED" if repeats else "LABEL_OPTIONAL", **kind
            )
    return factory.GetMessages([file])["Example"]
