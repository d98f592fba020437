"""RLDS, as TensorFlow Datasets writes it: TFRecord files with a record for each episode, and `features.json`."""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.columns import NOT_RECORDED, Column, ColumnSource, Episode, array_column, text_of
from diffpolicy.data.io.episode_files import open_all
from diffpolicy.data.io.image_files import decode_float_images, decode_images
from diffpolicy.data.io.layouts import steps_in
from diffpolicy.data.io.tfrecord import read_example, record_offsets
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.data.problems import Cause, Problem, attempt, reading
from diffpolicy.data.selection import INSTRUCTION, actions_by_name
from diffpolicy.data.source import EpisodeSource
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import read_json
from diffpolicy.utils.parallel import THREADS

FEATURES, INFO, STEPS = "features.json", "dataset_info.json", "steps/"
SHARD = re.compile(r".*-(?P<split>\w+)\.tfrecord-\d+-of-(?P<count>\d+)")
MAX_KEPT_NUMBERS = 256  # of a step. Larger keys are read again when they are needed.

Feature = Mapping[str, Any]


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
    examples = lru_cache(THREADS)(read_example)  # an episode's frames are read a few at a time
    found: dict[str, dict[str, Column | Problem] | Problem] = {}
    splits: dict[str, list[str]] = {}
    for file, episodes in open_all("Opening episodes", partial(_read_shard, features, examples), list(shards)).items():
        for columns in [episodes] if isinstance(episodes, Problem) else episodes:
            splits.setdefault(shards[file]["split"], []).append(label := str(len(found)))
            found[label] = columns
    source = ColumnSource(
        path,
        "rlds",
        [Episode(label, columns) for label, columns in found.items() if not isinstance(columns, Problem)],
        {label: problem for label, problem in found.items() if isinstance(problem, Problem)},
        _skip_reason,
    )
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


def _read_shard(
    features: Mapping[str, Feature], examples: Callable, file: Path
) -> list[dict[str, Column | Problem] | Problem]:
    offsets: list[int] = []
    damage = attempt(offsets.extend, record_offsets(file))
    limits.check_limit(file, len(offsets), limits.MAX_EPISODES, "episodes")
    episodes = [attempt(_episode, features, partial(examples, file, offset), file, offset) for offset in offsets]
    return [*episodes, damage] if damage else episodes


def _episode(
    features: Mapping[str, Feature], example: Callable[[], dict[str, Any]], file: Path, offset: int
) -> dict[str, Column | Problem]:
    stored, columns = example(), dict[str, Column | Problem]()
    for key, feature in features.items():
        name = key.removeprefix(STEPS)
        if key.startswith(STEPS) or SUCCESS.fullmatch(key):
            column = (
                attempt(_column, feature, lambda key=key: example()[key], f"'{name}' in {file}")
                if key in stored
                else NOT_RECORDED
            )
            columns[name] = (
                replace(column, files=[file], location=(name, offset)) if isinstance(column, Column) else column
            )
    steps = steps_in(columns)
    actions = [
        each for key in actions_by_name(columns) if isinstance(each := columns[key], Column) and each.length == steps
    ]
    if steps > 1 and actions and not any(each.read(steps - 1, steps).any() for each in actions):
        # The last step has only an observation, and its action is padding. An outcome keeps that row.
        trimmed = {
            key: each for key, each in columns.items() if isinstance(each, Column) and not SUCCESS.fullmatch(key)
        }
        columns |= {key: replace(each, length=steps - 1) for key, each in trimmed.items() if each.length == steps}
    return columns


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
