"""A source built from one column per key and episode. Columns that disagree are reported as problems."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import mode
from typing import Self

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.keys import TEXT, KeyInfo
from diffpolicy.data.outcomes import CANDIDATE, EXPLORING, SUCCESS
from diffpolicy.data.problems import Cause, DataError, Fault, Problem, as_problem, attempt, group_by_cause
from diffpolicy.data.selection import actions_by_name, is_broken_sensor
from diffpolicy.data.source import INTACT, EpisodeSource
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.text import episodes_named, listed

NOT_RECORDED = Problem("Nothing is stored under that name.", Cause.NOT_RECORDED)
SINGLE_VALUE = Problem("It is a single value, not one per frame.", Cause.LENGTH)
NO_FRAMES = Problem("It has no frames.", Cause.LENGTH)
CAMERA_KINDS = ("image", "depth", "point_cloud")
MIN_SLACK, MAX_SLACK = 2, 10
"""Rows by which a recorder may start or stop a camera early or late. In between, a quarter of the episode."""


@dataclass(frozen=True, slots=True)
class Column:
    """One key of one episode."""

    info: KeyInfo
    length: int
    read: Callable[[int, int], np.ndarray]
    """(start, stop) -> those frames."""
    files: Sequence[Path] = ()
    location: object = None
    """With `files`, the column's `EpisodeSource.origin`."""
    problem: Problem | None = None
    """A warning about it, or a `Fault`, which makes it unreadable."""

    def map(self, convert: Callable[[np.ndarray], np.ndarray], info: KeyInfo) -> Self:
        """This column with its frames converted as they are read. `info` describes the result."""
        return replace(self, info=info, read=lambda start, stop: convert(self.read(start, stop)))

    def take(self, rows: np.ndarray) -> Self:
        """These of its frames, which are in order and may repeat."""

        def read(start: int, stop: int) -> np.ndarray:
            first = int(rows[start])
            return self.read(first, int(rows[stop - 1]) + 1)[rows[start:stop] - first]

        return replace(self, length=len(rows), read=read)


Columns = dict[str, Column | Problem]
Found = dict[str, Columns | Problem]
"""Each episode by its label, or the reason why it does not open."""


@dataclass(frozen=True)
class Episode:
    label: str
    columns: Mapping[str, Column | Problem | str]
    """A key that cannot be read has the reason in place of its column."""


def episodes_and_unread(found: Found) -> tuple[list[Episode], dict[str, Problem]]:
    """As `ColumnSource` takes them."""
    episodes = [Episode(label, columns) for label, columns in found.items() if not isinstance(columns, Problem)]
    return episodes, {label: problem for label, problem in found.items() if isinstance(problem, Problem)}


def only_columns(columns: Mapping[str, object]) -> dict[str, Column]:
    return {key: column for key, column in columns.items() if isinstance(column, Column)}


def steps_in(columns: Mapping[str, object]) -> int:
    """The usual length of an episode's actions, or else of all its columns."""
    lengths = {key: column.length for key, column in only_columns(columns).items()}
    return mode([lengths[key] for key in actions_by_name(lengths) or lengths] or [0])


def without_final_row(columns: Columns, steps: int) -> Columns:
    """Less the row that follows the last of `steps` actions. Only an outcome needs it."""
    longer = {key: each for key, each in only_columns(columns).items() if each.length == steps + 1}
    return columns | {key: replace(each, length=steps) for key, each in longer.items() if not SUCCESS.fullmatch(key)}


def camera_slack(rows: int) -> int:
    return min(max(MIN_SLACK, rows // 4), MAX_SLACK)


def describe(shape: Sequence[int], dtype: np.dtype) -> KeyInfo:
    """One frame of an array with time first."""
    if dtype.kind in "SUT" and math.prod(shape[1:]) == 1:
        return TEXT
    return KeyInfo(tuple(shape[1:]), dtype.newbyteorder("=") if dtype.kind in "iuf" else dtype)


def text_of(value: object) -> str:
    """A stored string, whether as bytes or in an array of one. Empty for anything else."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value if isinstance(value, str) else ""


def as_described(values: np.ndarray, info: KeyInfo) -> np.ndarray:
    """Stored frames in the form that `describe` promises."""
    if info.kind == "text" and (values.ndim, values.dtype.kind) != (1, "U"):
        return np.array([text_of(value) for value in values], str)
    return values.astype(info.dtype, copy=False)


def array_column(values: np.ndarray) -> Column:
    info = describe(values.shape, values.dtype)
    return Column(info, len(values), lambda start, stop: as_described(values[start:stop].copy(), info))


def end_to_end(columns: Sequence[Column]) -> Column:
    """One key of an episode that is spread over several files."""

    def read(start: int, stop: int) -> np.ndarray:
        pieces = []
        for column in columns:
            if start < column.length and stop > 0:
                pieces.append(column.read(max(start, 0), min(stop, column.length)))
            start, stop = start - column.length, stop - column.length
        require(len({each.shape[1:] for each in pieces}) == 1, "Its rows differ in width. Store one width throughout.")
        return np.concatenate(pieces)

    files, locations = [file for column in columns for file in column.files], [column.location for column in columns]
    return Column(columns[0].info, sum(column.length for column in columns), read, files, locations)


def sentence_column(sentence: str, beside: Mapping[str, object]) -> Column:
    """An episode's one sentence, repeated for each action of its other columns."""
    return Column(TEXT, steps_in(beside), lambda start, stop: np.full(stop - start, sentence))


class ColumnSource(EpisodeSource):
    """The actions decide which episodes exist and how long they are.

    `unread` gives the reason for each episode or file that could not be opened. Episodes without usable actions join
    it. `skip_reason(key)` says why the format does not observe a key, or is empty. Without `actions`, they are
    found by name.
    """

    def __init__(
        self,
        path: Path,
        format: str,
        episodes: Sequence[Episode],
        unread: Mapping[str, Problem | str],
        skip_reason: Callable[[str], str] = lambda key: "",
        actions: Sequence[str] = (),
    ) -> None:
        self.path, self.format, self.unread = path, format, dict(unread)
        self.problems: list[Problem] = []
        self.masks: dict[str, list[int]] = {}
        self.default_actions: list[str] = list(actions) or _action_keys(episodes)
        self.refitted: dict[str, dict[int, int]] = {}
        self._episodes, self.episode_lengths = self._with_actions(episodes)
        limits.check_limit(path, sum(self.episode_lengths), limits.MAX_FRAMES, "frames")

        names = list(dict.fromkeys(key for episode in self._episodes for key in episode.columns))
        limits.check_limit(path, len(names), limits.MAX_KEYS, "keys")
        self.not_observed: dict[str, str] = {key: reason for key in names if (reason := skip_reason(key))}
        self.keys: dict[str, KeyInfo] = {}
        self.gaps: dict[str, dict[int, Problem]] = {}
        self.spoilt: dict[str, dict[int, str]] = {}
        self._padded: set[int] = set()
        for key in names:
            self._add_key(key)
        self._report_gaps()

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        gaps = self.gaps.get(key, {})
        values = gaps[episode] if episode in gaps else attempt(_read_checked, self._column(key, episode), start, stop)
        if isinstance(values, Problem):
            raise DataError(f"'{key}' of episode {self.label(episode)}: {values}", values.cause)
        return as_described(values, self.keys[key])

    def label(self, episode: int) -> str:
        return self._episodes[episode].label

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        column = self._column(key, episode)
        return column.files or [self.path], column.location or (key, self.label(episode))

    def add_mask(self, name: str, labels: Iterable[str]) -> None:
        wanted = set(labels)
        self.masks[name] = [position for position, episode in enumerate(self._episodes) if episode.label in wanted]

    def report(self, message: str, cause: Cause = Cause.OTHER) -> None:
        self.problems.append(Problem(message, cause))

    def _column(self, key: str, episode: int) -> Column:
        column = self._episodes[episode].columns[key]
        assert isinstance(column, Column)
        return column

    def _with_actions(self, episodes: Sequence[Episode]) -> tuple[list[Episode], list[int]]:
        usual = {key: _usual_info(episodes, key) for key in self.default_actions}
        kept, lengths = list[Episode](), list[int]()
        for episode in episodes:
            if isinstance(length := attempt(_episode_length, episode, usual), Problem):
                self.unread[episode.label] = length
            else:
                columns = {key: _repaired(key, column, length) for key, column in episode.columns.items()}
                for key, stored in only_columns(episode.columns).items():
                    if stored is not columns[key]:
                        self.refitted.setdefault(key, {})[len(kept)] = stored.length
                kept.append(Episode(episode.label, columns))
                lengths.append(length)
        groups = group_by_cause(self.unread.items())
        if not kept:
            reason = next(iter(groups.values()), "It holds no episodes. Check the path, or copy the dataset again.")
            raise UserError(f"No episode of {self.path} can be read. {reason}")
        for labels, problem in groups.items():
            self.report(f"Leaving out {episodes_named(labels)}. {problem}", problem.cause)
        return kept, lengths

    def _add_key(self, key: str) -> None:
        usual = _usual_info(self._episodes, key)
        dtypes, warnings = set(), []
        for position, (episode, length) in enumerate(zip(self._episodes, self.episode_lengths, strict=True)):
            column = _checked(episode.columns.get(key, NOT_RECORDED), length, usual)
            if isinstance(column, Problem):
                self.gaps.setdefault(key, {})[position] = column
                continue
            limits.check_array(f"'{key}' of episode {episode.label} in {self.path}", length, column.info)
            dtypes.add(column.info.dtype)
            if isinstance(column.problem, Fault):
                self.gaps.setdefault(key, {})[position] = column.problem
            elif column.problem and key not in self.not_observed:
                warnings.append((episode.label, column.problem))
                if column.problem.cause is Cause.SHORT_VIDEO:
                    self._padded.add(position)
                elif column.problem.cause is Cause.NOT_RECORDED:
                    self.spoilt.setdefault(key, {})[position] = "declared but never written"
        if usual and dtypes:
            self.keys[key] = KeyInfo(usual.shape, np.result_type(*dtypes)) if usual.kind == "vector" else usual
        for labels, problem in group_by_cause(warnings).items():
            self.report(f"'{key}' in {episodes_named(labels)}: {problem}", problem.cause)

    def _report_gaps(self) -> None:
        optional = {*self.not_observed, *filter(SUCCESS.fullmatch, self.gaps), CANDIDATE, EXPLORING}
        observed = {key: gaps for key, gaps in self.gaps.items() if key not in optional}
        faulty = {e for gaps in observed.values() for e, gap in gaps.items() if isinstance(gap, Fault)}
        if faulty or self._padded:
            usable = set(range(len(self._episodes))) - faulty
            self.masks[INTACT] = sorted(usable - self._padded or usable)
        keys_by_problem = defaultdict(list)
        for key, gaps in observed.items():
            for labels, problem in group_by_cause((self.label(e), gap) for e, gap in gaps.items()).items():
                keys_by_problem[labels, problem, self._gap_advice(key, problem)].append(f"'{key}'")
        for (labels, problem, advice), keys in keys_by_problem.items():
            where = "any episode" if len(labels) == len(self._episodes) > 1 else episodes_named(labels)
            self.report(f"Cannot use {listed(keys)} in {where}. {problem} {advice}", problem.cause)

    def _gap_advice(self, key: str, problem: Problem) -> str:
        if isinstance(problem, Fault) and self.masks[INTACT]:
            return f"Or train on the other episodes with data.train_mask={INTACT}, or set data.obs_keys."
        if isinstance(problem, Fault) or is_broken_sensor(self, key):
            return "Or leave it out of data.obs_keys."
        if key in self.keys:
            return "A run that observes it leaves those episodes out; data.obs_keys decides."
        return "Training goes on without it."


def _action_keys(episodes: Sequence[Episode]) -> list[str]:
    counts = Counter(key for episode in episodes for key in episode.columns)
    keys = actions_by_name(counts)
    if len(keys) <= 1:
        return keys
    parts = {key: _usual_info(episodes, key) for key in keys if 2 * counts[key] > len(episodes)}
    return [key for key, info in parts.items() if info and info.kind == "vector"]


def _episode_length(episode: Episode, actions: Mapping[str, KeyInfo | None]) -> int | Problem:
    """The number of actions, all of which must be readable. Without known actions, the length of most columns."""
    if not actions:
        lengths = [column.length for column in only_columns(episode.columns).values() if column.length]
        return mode(lengths) if lengths else NO_FRAMES
    length = 0
    for key, usual in actions.items():
        column = episode.columns.get(key, Problem(f"It has no '{key}'.", Cause.NOT_RECORDED))
        if not isinstance(column, Column):
            return as_problem(column)
        if not column.length:
            return NO_FRAMES
        length = length or column.length
        limits.check_array(f"'{key}' of episode {episode.label}", length, column.info)
        if isinstance(mismatch := _checked(column, length, usual), Problem):
            return Problem(f"Its '{key}' does not fit. {mismatch}", mismatch.cause)
        if column.info.kind == "vector":
            _read_checked(column, 0, length)
    return length


def _repaired(key: str, column: Column | Problem | str, length: int) -> Column | Problem | str:
    """An outcome or a camera that does not quite fit an episode of this length, made to."""
    if not isinstance(column, Column) or column.length == length:
        return column
    if SUCCESS.fullmatch(key) and column.length in (1, length + 1):  # the last row tells how the episode ended
        return column.take(np.arange(1, length + 1).clip(max=column.length - 1))
    lacking, slack = length - column.length, min(camera_slack(length), column.length - 1)
    if column.info.kind not in CAMERA_KINDS or lacking == -1 or abs(lacking) > slack:
        return column
    remedy = "the last is repeated" if lacking > 0 else "the excess is trimmed"
    cause = Cause.SHORT_VIDEO if lacking > 1 else Cause.LENGTH
    problem = column.problem or Problem(f"It has {column.length} frames for {length} actions, so {remedy}.", cause)
    return replace(column.take(np.arange(length).clip(max=column.length - 1)), problem=problem)


def _checked(column: Column | Problem | str, length: int, usual: KeyInfo | None) -> Column | Problem:
    """The column, if it fits an episode of this length and the key's usual shape."""
    if not isinstance(column, Column):
        return as_problem(column)
    rows = f"It has {column.length} rows for {length} actions"
    if usual is None or column.length not in (length, length + 1):
        is_sensor = column.length > 1 and (column.info.kind in CAMERA_KINDS or length / 2 < column.length < 2 * length)
        return Problem(f"{rows}: store one row per action.", Cause.MISALIGNED if is_sensor else Cause.LENGTH)
    if _signature(column.info) != _signature(usual):
        return Problem(
            f"It is {column.info.dtype} of shape {column.info.shape} where most episodes have {usual.dtype} of "
            f"shape {usual.shape}: store every episode alike.",
            Cause.SHAPE,
        )
    if column.length > length and not column.problem:
        message = f"{rows}. The last is taken for the observation after the last action, and left out."
        return replace(column, problem=Problem(message, Cause.LENGTH))
    return column


def _read_checked(column: Column, start: int, stop: int) -> np.ndarray:
    values = column.read(start, stop)
    if values.shape != (expected := (stop - start, *column.info.shape)):
        raise UserError(
            f"Frames {start} to {stop - 1} in {listed(column.files)} have the shape {values.shape}, "
            f"not {expected} like the rest. Store every frame at one size."
        )
    return values


@cache
def _signature(info: KeyInfo) -> object:
    """What must be equal between episodes. The dtype of an image sets its scale, so it counts."""
    return (info.shape, info.kind) if info.kind in ("vector", "text") else info


def _usual_info(episodes: Sequence[Episode], key: str) -> KeyInfo | None:
    infos = [column.info for e in episodes if isinstance(column := e.columns.get(key), Column) and column.length]
    counts = Counter(map(_signature, infos))
    return max(infos, key=lambda info: counts[_signature(info)], default=None)
