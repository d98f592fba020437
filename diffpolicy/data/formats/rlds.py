"""RLDS, as TensorFlow Datasets writes it: `features.json`, and TFRecord files with a `tf.train.Example` per episode."""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from struct import unpack
from typing import Any

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.columns import (
    NOT_RECORDED,
    Column,
    Columns,
    ColumnSource,
    Found,
    array_column,
    episodes_and_unread,
    only_columns,
    steps_in,
    text_of,
    without_final_row,
)
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.io.image_files import decode_float_images, decode_images
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.data.problems import Cause, Problem, attempt, check_file, reading
from diffpolicy.data.selection import INSTRUCTION, actions_by_name
from diffpolicy.data.source import EpisodeSource
from diffpolicy.utils.errors import import_extra, require
from diffpolicy.utils.files import read_json
from diffpolicy.utils.parallel import THREADS

FEATURES, INFO, STEPS = "features.json", "dataset_info.json", "steps/"
SHARD = re.compile(r".*-(?P<split>\w+)\.tfrecord-\d+-of-(?P<count>\d+)")
MAX_KEPT_NUMBERS = 256  # of a step. Larger keys are read again when they are needed.

Feature = Mapping[str, Any]

HEADER_BYTES, CHECKSUM_BYTES = 12, 4
# The wire format of tf.train.Example. A map is a repeated pair.
SCHEMA = {
    "Example": [("features", "Features", False)],
    "Features": [("feature", "Pair", True)],
    "Pair": [("key", "STRING", False), ("value", "Feature", False)],
    "Feature": [("bytes", "BytesList", False), ("floats", "FloatList", False), ("integers", "Int64List", False)],
    "BytesList": [("value", "BYTES", True)],
    "FloatList": [("value", "FLOAT", True)],
    "Int64List": [("value", "INT64", True)],
}


def recognises(path: Path) -> bool:
    return (path / INFO).is_file() and ((path / FEATURES).is_file() or any(path.glob("*.tfrecord-*")))


def open_source(path: Path) -> EpisodeSource:
    shards = {file: match for file in sorted(path.glob("[!.]*")) if (match := SHARD.fullmatch(file.name))}
    require(shards, f"{path} has no .tfrecord files. Download them, or build the dataset with file_format='tfrecord'.")
    with reading(path / FEATURES):
        features = dict(_leaves(read_json(path / FEATURES)))
    limits.check_limit(path, len(features), limits.MAX_KEYS, "keys")
    require(
        any(key.startswith(STEPS) for key in features),
        f"{path / FEATURES} describes no 'steps', so it is not RLDS, or is from a TensorFlow Datasets before 4.5.",
    )
    examples = lru_cache(THREADS)(_read_example)  # an episode's frames are read a few at a time
    found: Found = {}
    splits: dict[str, list[str]] = {}
    for file, episodes in open_all("Opening episodes", partial(_read_shard, features, examples), list(shards)).items():
        for columns in [episodes] if isinstance(episodes, Problem) else episodes:
            splits.setdefault(shards[file]["split"], []).append(label := str(len(found)))
            found[label] = columns
    source = ColumnSource(path, "rlds", *episodes_and_unread(found), _skip_reason)
    for split, labels in splits.items():
        source.add_mask(split, labels)
        own = [int(match["count"]) for match in shards.values() if match["split"] == split]
        if len(own) < own[0]:
            source.report(f"Only {len(own)} of the {own[0]} files of '{split}' are in {path}.", Cause.MISSING)
    return source


def _leaves(feature: Feature, key: str = "") -> Iterator[tuple[str, Feature]]:
    if "featuresDict" in feature:
        for name, inner in sorted(feature["featuresDict"].get("features", {}).items()):
            yield from _leaves(inner, f"{key}/{name}".lstrip("/"))
    elif "sequence" in feature and f"{key}/" == STEPS:
        yield from _leaves(feature["sequence"]["feature"], key)
    else:
        yield key, feature


def _read_shard(features: Mapping[str, Feature], examples: Callable, file: Path) -> list[Columns | Problem]:
    offsets: list[int] = []
    damage = attempt(offsets.extend, _record_offsets(file))
    limits.check_limit(file, len(offsets), limits.MAX_EPISODES, "episodes")
    episodes = [attempt(_episode, features, partial(examples, file, offset), file, offset) for offset in offsets]
    return [*episodes, damage] if damage else episodes


def _episode(
    features: Mapping[str, Feature], example: Callable[[], dict[str, Any]], file: Path, offset: int
) -> Columns:
    def column(key: str, name: str) -> Column:
        found = _column(features[key], lambda: example()[key], f"'{name}' in {file}")
        return replace(found, files=[file], location=(name, offset))

    stored = example()
    names = {key: key.removeprefix(STEPS) for key in features if key.startswith(STEPS) or SUCCESS.fullmatch(key)}
    columns = {name: attempt(column, key, name) if key in stored else NOT_RECORDED for key, name in names.items()}
    steps, arrays = steps_in(columns), only_columns(columns)
    actions = [arrays[key] for key in actions_by_name(columns) if key in arrays and arrays[key].length == steps]
    # A last step may have only an observation, and then its action is padding.
    is_padded = steps > 1 and actions and not any(each.read(steps - 1, steps).any() for each in actions)
    return without_final_row(columns, steps - 1) if is_padded else columns


def _column(feature: Feature, values: Callable[[], Sequence[Any]], subject: str) -> Column:
    """`values` gives all steps' numbers end to end, or the bytes of each step."""
    with reading(subject):
        tensor = feature.get("tensor", {"dtype": "int64"} if "classLabel" in feature else {})
        if "text" in feature or tensor.get("dtype") == "string":
            return array_column(np.array([text_of(value) for value in values()], str))
        if "image" in feature:
            decode = decode_float_images if feature["image"].get("dtype") == "float32" else decode_images
            (first,) = decode(values()[:1], subject)
            return Column(KeyInfo(first.shape, first.dtype), len(values()), lambda a, b: decode(values()[a:b], subject))
        shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
        require(tensor and min(shape, default=1) > 0, f"{subject} varies in size, or is of a type that is not read.")
        info, size = KeyInfo(shape, np.dtype(tensor["dtype"])), math.prod(shape)
        encoding = tensor.get("encoding", "none")
        length = len(values()) // (size if encoding == "none" else 1)
        limits.check_array(subject, length, info)

    def read(start: int, stop: int) -> np.ndarray:
        with reading(subject):
            if encoding == "none":
                return np.array(values()[start * size : stop * size]).astype(info.dtype).reshape(-1, *shape)
            rows = values()[start:stop]
            if encoding == "zlib":
                rows = [zlib.decompressobj().decompress(row, limits.frame_bytes(info)) for row in rows]
            return np.frombuffer(bytearray().join(rows), info.dtype).reshape(-1, *shape)

    return array_column(read(0, length)) if size <= MAX_KEPT_NUMBERS else Column(info, length, read)


def _skip_reason(key: str) -> str:
    if "embedding" in key:
        return "an embedding of the instruction, which a robot lacks"
    is_observed = key.startswith("observation") or (INSTRUCTION.search(key) and "/" not in key)
    return "" if is_observed else "not under observation/"


def _record_offsets(path: Path) -> Iterator[int]:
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


def _read_example(path: Path, offset: int) -> dict[str, Any]:
    """Each feature's sequence of bytes, floats or integers."""
    example = _example_type()()
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        data = file.read(_length(file.read(HEADER_BYTES), path))
        _check(data, file.read(CHECKSUM_BYTES))
        example.ParseFromString(data)
    lists = {pair.key: pair.value for pair in example.features.feature}
    return {key: each.bytes.value or each.floats.value or each.integers.value for key, each in lists.items()}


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
    descriptors = import_extra("google.protobuf.descriptor_pb2", "rlds")
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, type, repeats) in enumerate(fields, 1):
            kind = {"type": "TYPE_MESSAGE", "type_name": type} if type in SCHEMA else {"type": f"TYPE_{type}"}
            label = "LABEL_REPEATED" if repeats else "LABEL_OPTIONAL"
            message.field.add(name=field, number=number, label=label, **kind)
    return import_extra("google.protobuf.message_factory", "rlds").GetMessages([file])["Example"]
