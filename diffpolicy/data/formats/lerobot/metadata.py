"""What `meta/` claims. Any of it may be stale, missing or of the wrong type, so none of it is required."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diffpolicy.data import limits
from diffpolicy.data.io.parquet import read_records
from diffpolicy.data.problems import ReaderError, check_file, reading
from diffpolicy.data.source import frame_rate
from diffpolicy.utils.errors import UserError, require

PLACEHOLDER = re.compile(r"\{(\w+)(?::0?(\d)?d)?\}")


class Metadata:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.warnings: list[str] = []
        self.info = next(self._records("info.json"), {})
        if not (root / "meta/info.json").exists():
            self.warnings.append(f"{root / 'meta/info.json'} is missing, so the data files alone are read.")
        self.version = str(self.info.get("codebase_version", ""))[:8]
        require(not self.version.startswith("v1"), f"{root} is LeRobot {self.version}. Convert it to v2.0 or later.")
        self.fps = frame_rate(self.info.get("fps"))
        features = _mapping(self.info.get("features"))
        self.features = {key: _mapping(feature) for key, feature in features.items()}
        self.episodes = {
            number: record
            for record in self._records("episodes.jsonl", "episodes/*.parquet", "episodes/*/*.parquet")
            if (number := as_int(record.get("episode_index"))) is not None
        }
        self.tasks: dict[int | None, str] = {}
        for position, record in enumerate(self._records("tasks.jsonl", "tasks.parquet")):
            texts = [value for value in (record.get("task"), *record.values()) if isinstance(value, str)]
            if texts:
                self.tasks[as_int(record.get("task_index", position))] = texts[0]

    def shape(self, key: str) -> tuple[int, ...]:
        """Empty if none is declared."""
        declared = self.features.get(key, {}).get("shape")
        sizes = [as_int(size) for size in declared] if isinstance(declared, list) else [None]
        return tuple(size for size in sizes if size) if all(sizes) else ()

    def names(self, key: str) -> list[str]:
        """They come as a list, as a list in a list, in groups such as `motors`, or as name -> position."""
        return list(_strings_in(self.features.get(key, {}).get("names")))

    def video_settings(self, key: str) -> dict[str, Any]:
        """A camera's `info`, once called `video_info`, without the `video.` that some of its names have."""
        feature = self.features.get(key, {})
        settings = _mapping(feature.get("video_info")) | _mapping(feature.get("info"))
        return {name.removeprefix("video."): value for name, value in settings.items()}

    def splits(self) -> dict[str, range]:
        stated = _mapping(self.info.get("splits"))
        spans = {name: re.fullmatch(r"(\d{1,9}):(\d{1,9})", str(span)) for name, span in stated.items()}
        return {name: range(int(span[1]), int(span[2])) for name, span in spans.items() if span}

    def file_numbers(self, episode: int, prefix: str) -> tuple[int, int] | None:
        """The chunk and file of an episode's `data` or `videos/<key>`."""
        chunk, file = (as_int(self.field(episode, prefix, name)) for name in ("chunk_index", "file_index"))
        return None if file is None else (chunk or 0, file)

    def seconds(self, episode: int, key: str, name: str) -> float | None:
        value = self.field(episode, f"videos/{key}", name)
        return float(value) if isinstance(value, int | float) and abs(value) < 1e12 else None

    def field(self, episode: int, prefix: str, name: str) -> object:
        record, column = self.episodes.get(episode, {}), f"{prefix}/{name}"
        value = record.get(column, record.get(column.replace("/", "_")))
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    def fill(self, template: str, **values: object) -> Path | None:
        """A path template of info.json, filled in. None if it is unusable or leads out of the dataset."""
        text = self.info.get(template)
        if not isinstance(text, str):
            return None
        path = Path(PLACEHOLDER.sub(lambda m: str(values.get(m[1], m[0])).zfill(int(m[2] or 0)), text))
        is_usable = not (path.is_absolute() or ".." in path.parts or re.search(r"[{\0]", str(path)))
        return self.root / path if is_usable and len(str(path)) < 250 else None

    def _records(self, *patterns: str) -> Iterator[dict[str, Any]]:
        for file in (file for pattern in patterns for file in sorted(self.root.glob(f"meta/{pattern}"))):
            try:
                if not file.name.startswith("."):
                    yield from read_records(file) if file.suffix == ".parquet" else _json_records(file)
            except ReaderError:
                raise
            except UserError as error:
                self.warnings.append(f"{error} Until then, what it describes is taken from the other files.")


def as_int(value: object) -> int | None:
    """Some writers store every number as a double."""
    is_whole = isinstance(value, int | float) and 0 <= value < 2**53 and value == math.floor(value)
    return int(value) if is_whole else None  # type: ignore[call-overload]


def _json_records(file: Path) -> Iterator[dict[str, Any]]:
    check_file(file)
    limits.check_limit(file, file.stat().st_size, limits.METADATA_BYTES, "bytes")
    with reading(file):
        text = file.read_text(encoding="utf-8-sig")
        for line in text.split("\n") if file.suffix == ".jsonl" else [text]:
            if line.strip():
                yield _mapping(json.loads(line))


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        is_positions = all(isinstance(position, int) for position in value.values())
        value = sorted(value, key=value.__getitem__) if is_positions else list(value.values())
    if isinstance(value, list):
        for part in value:
            yield from _strings_in(part)
    elif isinstance(value, str):
        yield value
