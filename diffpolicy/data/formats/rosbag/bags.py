"""One pass over a bag's files, which keeps its numbers and where its images are."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.formats.rosbag.containers import CONTAINERS, Channel, Container, Message
from diffpolicy.data.formats.rosbag.messages import Reading, deserialise, kind_of, readings, stamp_of
from diffpolicy.data.formats.rosbag.signals import Signal, Stream
from diffpolicy.data.problems import Cause, DataError, Problem, as_problem, attempt, check_file, reading
from diffpolicy.utils.errors import UserError, import_extra

PLACE = ("file", "block", "record")
WANTED_TEXT = re.compile(r"task|instruction|language|prompt|episode|marker|recording", re.IGNORECASE)
MAX_SEAM_SECONDS = 0.5


@dataclass
class Topic:
    channel: Channel
    messages: int = 0
    undecoded: int = 0
    first: float = np.inf
    last: float = -np.inf


class Bag:
    """Times are in seconds from its first message. A text is stored as its number in `texts`."""

    def __init__(self, name: str, spool: IO[bytes]) -> None:
        self.name, self._spool = name, spool
        self.files: list[Container] = []
        self.topics: dict[str, Topic] = {}
        self.streams: dict[str, dict[frozenset[str], Stream]] = defaultdict(dict)
        self.topic_of: dict[str, Topic] = {}
        """By key."""
        self.texts: dict[str, int] = {}
        self.damage: Problem | None = None
        self._origin: int | None = None
        self._plans: dict[str, tuple[float, float, list[Reading]]] = {}

    def add_file(self, path: Path) -> None:
        self.files.append(file := _container(path))
        try:
            check_file(path)
            with reading(path, "It was cut off, as by a crash, or is damaged."):
                for message in file.messages():
                    self._add(message)
        except DataError as error:
            if error.cause is Cause.TOO_LARGE or not self.topics:
                raise
            self.damage = as_problem(error)
        finally:
            for topic in self._plans:
                self._follow_plan(topic, until=np.inf)
            for stream in (stream for streams in self.streams.values() for stream in streams.values()):
                stream.flush()

    def continues_in(self, path: Path) -> bool:
        """Whether rosbag2 went on in that file when the last had reached its size."""
        last, prefix = self.files[-1].path, path.stem.rpartition("_")[0]
        is_one_recording = (path.parent / "metadata.yaml").exists() or prefix == path.parent.name
        if not (is_one_recording and self.topics and last.parent == path.parent and path.suffix in (".mcap", ".db3")):
            return False
        first, end = attempt(_first_arrival, path), max(topic.last for topic in self.topics.values())
        return isinstance(first, Problem) or abs(self._seconds(first) - end) < MAX_SEAM_SECONDS

    def signals(self, keys: Collection[str]) -> dict[str, Signal]:
        return {key: Signal(list(streams.values())) for key, streams in self.streams.items() if key in keys}

    def _seconds(self, nanoseconds: int) -> float:
        self._origin = nanoseconds if self._origin is None else self._origin
        return (nanoseconds - self._origin) / 1e9

    def _add(self, message: Message) -> None:
        name, kind, arrival = message.channel.topic.strip("/"), kind_of(message.channel), self._seconds(message.arrival)
        if not (topic := self.topics.get(name)):
            limits.check_limit(self.files[-1].path, len(self.topics) + 1, limits.MAX_KEYS, "topics")
            topic = self.topics[name] = Topic(message.channel)
        topic.messages += 1
        topic.first, topic.last = min(topic.first, arrival), max(topic.last, arrival)
        limits.check_limit(f"/{name} in {self.files[-1].path}", topic.messages, limits.MAX_FRAMES, "messages")
        if not kind or (kind in ("text", "event") and not WANTED_TEXT.search(name)):
            return
        try:
            content = deserialise(message)
            if kind == "camera":
                found = [Reading("", PLACE, (len(self.files) - 1, *message.place))]
            elif kind in ("text", "event"):
                found = [Reading("", [name], [self.texts.setdefault(getattr(content, "data", ""), len(self.texts))])]
            else:
                found = list(readings(message.channel, content))
        except (import_extra("rosbags.serde", "ros").SerdeError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            topic.undecoded += 1
            return
        self._follow_plan(name, until=arrival)
        self._plans[name] = arrival, self._seconds(stamp) if (stamp := stamp_of(content)) else np.nan, found

    def _follow_plan(self, topic: str, until: float) -> None:
        """Stores a topic's last message. Of a trajectory, only the part that ran before the next replaced it."""
        arrival, stamp, found = self._plans.get(topic, (0, 0, []))
        for suffix, names, values, delay in found:
            if delay and arrival + delay >= until:
                continue
            streams = self.streams[topic + suffix]
            if not (stream := streams.get(columns := frozenset(names))):
                limits.check_limit(f"/{topic} in {self.name}", len(streams) + 1, limits.MAX_KEYS, "sets of columns")
                limits.check_limit(f"/{topic} in {self.name}", len(names), limits.MAX_COLUMNS, "columns")
                stream = streams[columns] = Stream(names, self._spool)
                self.topic_of[topic + suffix] = self.topics[topic]
            stream.append(arrival + delay, stamp + delay, names, values)
        found.clear()


def bag_files(path: Path) -> list[Path]:
    """The file itself, or those in the folder and in the folders in it."""
    files = [*path.glob("[!.]*"), *path.glob("[!._]*/[!.]*")] if path.is_dir() else [path]
    return [file for file in files if file.name.removesuffix(".zstd").endswith(tuple(CONTAINERS)) and not file.is_dir()]


def read_bags(
    root: Path, files: Sequence[Path], spool: IO[bytes], advance: Callable[[], None]
) -> tuple[list[Bag], dict[str, Problem]]:
    """With the reason for each that does not open. A bag is named after its folder if it has that to itself."""
    bags: list[Bag] = []
    unread, neighbours = {}, Counter(file.parent for file in files)
    for file in files:
        if not (bags and bags[-1].continues_in(file)):
            is_alone = neighbours[file.parent] == 1 and file.parent != root
            name = (file.parent if is_alone else file.with_suffix("")).relative_to(root).as_posix()
            bags.append(Bag(name, spool))
        if isinstance(problem := attempt(bags[-1].add_file, file), Problem) or not bags[-1].topics:
            unread[bags.pop().name] = problem or Problem(f"{file} holds no messages.", Cause.LENGTH)
        advance()
    return bags, unread


def _container(path: Path) -> Container:
    if path.suffix == ".zstd":
        raise DataError(f"{path} is compressed as a whole. Unpack it with `zstd -d --rm`.", Cause.UNREADABLE)
    return next(kind for suffix, kind in CONTAINERS.items() if path.name.endswith(suffix))(path)


def _first_arrival(path: Path) -> int:
    with reading(path), closing(_container(path).messages()) as messages:
        return next(messages).arrival
