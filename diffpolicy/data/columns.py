"""A source put together from one column per key and episode, which need not agree with each other."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.keys import TEXT, KeyInfo
from diffpolicy.data.selection import actions_by_name
from diffpolicy.data.source import INTACT, EpisodeSource, Fault
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.text import episodes_named, listed

NOT_RECORDED = "The files hold nothing under that name."


@dataclass(frozen=True, slots=True)
class Column:
    """One key of one episode."""

    info: KeyInfo
    length: int
    read: Callable[[int, int], np.ndarray]
    """(start, stop) -> those frames."""
    files: Sequence[Path] = ()
    place: object = None
    """With `files`, the column's `EpisodeSource.origin`."""
    remark: str = ""
    """What the user should know about it. A `Fault` makes it unreadable."""


@dataclass(frozen=True)
class Episode:
    label: str
    columns: dict[str, Column | str]
    """A key that cannot be read has the reason in place of its column."""


def array_column(values: np.ndarray) -> Column:
    info = TEXT if values.dtype.kind == "U" else KeyInfo(values.shape[1:], values.dtype)
    return Column(info, len(values), lambda start, stop: values[start:stop].copy())


def sentence_column(sentence: str, length: int) -> Column:
    return array_column(np.broadcast_to(np.array(sentence), length))


class ColumnSource(EpisodeSource):
    """The actions decide which episodes exist and how long they are. Whatever disagrees becomes a problem.

    `unread` gives the reason for each episode or file that did not get as far as having columns.
    """

    def __init__(
        self,
        path: Path,
        format: str,
        episodes: Sequence[Episode],
        unread: Mapping[str, str],
        why_unobserved: Callable[[str], str] = lambda key: "",
    ) -> None:
        self.path, self.format = path, format
        self.problems: list[str] = []
        self.masks: dict[str, list[int]] = {}
        self.default_actions: list[str] = _action_keys(episodes)
        self._episodes, self.episode_lengths = self._with_actions(episodes, dict(unread))
        limits.check_limit(path, sum(self.episode_lengths), limits.MAX_FRAMES, "frames")

        names = list(dict.fromkeys(key for episode in self._episodes for key in episode.columns))
        limits.check_limit(path, len(names), limits.MAX_KEYS, "keys")
        self.not_observed: dict[str, str] = {key: reason for key in names if (reason := why_unobserved(key))}
        self.keys: dict[str, KeyInfo] = {}
        self.gaps: dict[str, dict[int, str]] = {}
        for key in names:
            self._add_key(key)
        self._report_gaps()

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        try:
            if reason := self.gaps.get(key, {}).get(episode):
                raise UserError(reason)
            values = _read_checked(self._column(key, episode), start, stop)
        except UserError as error:
            raise UserError(f"'{key}' of episode {self.label(episode)}: {error}") from error
        return values if self.keys[key].kind == "text" else values.astype(self.keys[key].dtype, copy=False)

    def label(self, episode: int) -> str:
        return self._episodes[episode].label

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        column = self._column(key, episode)
        return column.files or [self.path], column.place or (key, self.label(episode))

    def add_mask(self, name: str, labels: Iterable[str]) -> None:
        wanted = set(labels)
        self.masks[name] = [position for position, episode in enumerate(self._episodes) if episode.label in wanted]

    def _column(self, key: str, episode: int) -> Column:
        column = self._episodes[episode].columns[key]
        assert isinstance(column, Column)
        return column

    def _with_actions(self, episodes: Sequence[Episode], unread: dict[str, str]) -> tuple[list[Episode], list[int]]:
        usual = {key: _usual_info(episodes, key) for key in self.default_actions}
        kept, lengths = [], []
        for episode in episodes:
            try:
                lengths.append(_action_count(episode, usual))
                kept.append(episode)
            except UserError as error:
                unread[episode.label] = str(error)
        reason = next(iter(unread.values()), "It holds no episodes. Check the path, or copy the dataset again.")
        require(kept, f"No episode of {self.path} can be read. {reason}")
        # Files are named in the reasons, so what tells one cause from another is how a reason ends.
        by_cause = defaultdict(list)
        for label, reason in unread.items():
            by_cause[reason[-24:]].append(label)
        for labels in by_cause.values():
            self.problems.append(f"Leaving out {episodes_named(labels)}. {unread[labels[0]]}")
        return kept, lengths

    def _add_key(self, key: str) -> None:
        usual = _usual_info(self._episodes, key)
        gaps, dtypes, remarks = {}, set(), {}
        for position, (episode, length) in enumerate(zip(self._episodes, self.episode_lengths, strict=True)):
            column = episode.columns.get(key, NOT_RECORDED)
            if isinstance(column, str):
                gaps[position] = column
            elif mismatch := _mismatch(column, length, usual):
                gaps[position] = mismatch
            else:
                limits.check_array(f"'{key}' of episode {episode.label} in {self.path}", length, column.info)
                dtypes.add(column.info.dtype)
                if isinstance(column.remark, Fault):
                    gaps[position] = column.remark
                elif column.remark:
                    remarks[episode.label] = column.remark
                elif column.length > length:
                    remarks[episode.label] = (
                        f"It has {column.length} rows for {length} actions. The last is taken for the observation "
                        "after the last action, and left out."
                    )
        if usual and dtypes:
            self.keys[key] = KeyInfo(usual.shape, np.result_type(*dtypes)) if usual.kind == "vector" else usual
        if gaps:
            self.gaps[key] = gaps
        if remarks and key not in self.not_observed:
            self.problems.append(f"'{key}' in {episodes_named(list(remarks))}: {next(iter(remarks.values()))}")

    def _report_gaps(self) -> None:
        alike = defaultdict(list)
        faulty: set[int] = set()
        for key, gaps in self.gaps.items():
            if key not in self.not_observed:
                by_cause = defaultdict(list)
                for episode, reason in gaps.items():
                    by_cause[isinstance(reason, Fault), reason[-24:]].append(episode)
                for episodes in by_cause.values():
                    alike[tuple(episodes), gaps[episodes[0]], key in self.keys].append(f"'{key}'")
        for (affected, reason, is_usable), keys in alike.items():
            where = episodes_named([self.label(episode) for episode in affected])
            where = "any episode" if len(affected) == len(self._episodes) > 1 else where
            way_on = "Training goes on without it."
            if isinstance(reason, Fault):
                faulty.update(affected)
                way_on = f"Or train on the other episodes with data.train_mask={INTACT}, or set data.obs_keys."
            elif is_usable:
                way_on = "A run that observes it leaves those episodes out; data.obs_keys decides."
            self.problems.append(f"Cannot use {listed(keys)} in {where}. {reason} {way_on}")
        if faulty:
            self.masks[INTACT] = [episode for episode in range(len(self._episodes)) if episode not in faulty]


def _action_keys(episodes: Sequence[Episode]) -> list[str]:
    counts = Counter(key for episode in episodes for key in episode.columns)
    keys = actions_by_name(counts)
    if len(keys) <= 1:
        return keys
    parts = {key: _usual_info(episodes, key) for key in keys if 2 * counts[key] > len(episodes)}
    return [key for key, info in parts.items() if info and info.kind == "vector"]


def _action_count(episode: Episode, actions: Mapping[str, KeyInfo | None]) -> int:
    """Without known actions, the length of most columns."""
    if not actions:
        lengths = Counter(c.length for c in episode.columns.values() if isinstance(c, Column) and c.length)
        require(lengths, "It has no frames.")
        return lengths.most_common(1)[0][0]
    length = 0
    for key, usual in actions.items():
        column = episode.columns.get(key, f"It has no '{key}'.")
        if isinstance(column, str):
            raise UserError(column)
        require(column.length, "It has no frames.")
        length = length or column.length
        limits.check_array(f"'{key}' of episode {episode.label}", length, column.info)
        if mismatch := _mismatch(column, length, usual):
            raise UserError(f"Its '{key}' does not fit. {mismatch}")
        if column.info.kind == "vector":
            _read_checked(column, 0, length)
    return length


def _read_checked(column: Column, start: int, stop: int) -> np.ndarray:
    values = column.read(start, stop)
    if values.shape != (expected := (stop - start, *column.info.shape)):
        raise UserError(
            f"Frames {start} to {stop - 1} in {listed(column.files)} have the shape {values.shape}, "
            f"not {expected} like the rest. Store every frame at one size."
        )
    return values


@cache
def _form(info: KeyInfo) -> object:
    """What must be equal between episodes. The type of a picture sets its scale, so it counts."""
    return (info.shape, info.kind) if info.kind in ("vector", "text") else info


def _usual_info(episodes: Sequence[Episode], key: str) -> KeyInfo | None:
    infos = [column.info for e in episodes if isinstance(column := e.columns.get(key), Column) and column.length]
    forms = Counter(map(_form, infos)).most_common(1)
    return next((info for info in infos if _form(info) == forms[0][0]), None)


def _mismatch(column: Column, length: int, usual: KeyInfo | None) -> str:
    if usual is None or column.length not in (length, length + 1):
        return f"It has {column.length} rows for {length} actions: store one row per action."
    if _form(column.info) != _form(usual):
        return (
            f"It is {column.info.dtype} of shape {column.info.shape} where most episodes have {usual.dtype} of "
            f"shape {usual.shape}: store every episode alike."
        )
    return ""
