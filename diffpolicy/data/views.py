"""A dataset as the settings change it: with further keys, other kinds, fewer frames, or another origin."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from diffpolicy.data.keys import TEXT, KeyInfo
from diffpolicy.data.limits import frame_bytes
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.data.problems import Cause, Problem
from diffpolicy.data.profile import column_names
from diffpolicy.data.selection import check_keys
from diffpolicy.data.source import EpisodeSource, View, joined_width
from diffpolicy.data.units import Ranges
from diffpolicy.registry import MODALITIES
from diffpolicy.utils.errors import require, suggest
from diffpolicy.utils.text import split_columns
from diffpolicy_client.protocol import ACTION

READ_BYTES = 16 << 20
TASK = "task"

Origins = Mapping[str, Sequence[float]]
"""For an observed key, or for `action`, which is all action keys: a number for each column."""


class AliasedSource(View):
    """A source with additional keys: a stored key (`img`), its columns (`state[:2]`), or vectors joined (`a+b[:2]`).

    A stored key of the same name wins, and an alias of a key that is not stored is left out.
    """

    def __init__(self, source: EpisodeSource, aliases: Mapping[str, str]) -> None:
        super().__init__(source)
        self.keys: dict[str, KeyInfo] = dict(source.keys)
        self.gaps: dict[str, Mapping[int, Problem]] = dict(self.gaps)
        self.columns: dict[str, list[str]] = dict(self.columns)
        self._parts: dict[str, list[tuple[str, slice]]] = {}
        for alias, target in aliases.items():
            parts = [split_columns(target)]
            if parts[0][0] not in source.keys:
                parts = [split_columns(part.strip()) for part in target.split("+")]
            if alias not in source.keys and all(key in source.keys for key, _ in parts):
                self._add(alias, parts)
        self.aliases = {**self.aliases, **self._parts}

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        parts = []
        for stored, columns in self._parts.get(key, [(key, slice(None))]):
            values = self.source.read(stored, episode, start, stop)
            parts.append(values[..., columns] if values.ndim > 1 else values)
        return parts[0] if len(parts) == 1 else np.hstack([part.reshape(len(part), -1) for part in parts])

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        if key not in self._parts:
            return super().origin(key, episode)
        files, locations = zip(*(View.origin(self, stored, episode) for stored, _ in self._parts[key]), strict=True)
        return list(chain(*files)), (list(locations), self._parts[key])

    def _add(self, alias: str, parts: list[tuple[str, slice]]) -> None:
        infos = [_sliced(self.source.keys[key], columns) for key, columns in parts]
        self._parts[alias] = parts
        self.gaps[alias] = {episode: gap for key, _ in parts for episode, gap in self.gaps.get(key, {}).items()}
        if len(parts) == 1:
            self.keys[alias] = infos[0]
        else:
            require(all(info.kind == "vector" for info in infos), f"data.aliases.{alias} may join only vectors.")
            self.keys[alias] = _side_by_side(infos)
        names = [name for key, columns in parts for name in self.columns.get(key, [])[columns]]
        if names and len(names) == math.prod(self.keys[alias].shape):
            self.columns[alias] = names


def with_kinds(source: EpisodeSource, kinds: Mapping[str, str]) -> EpisodeSource:
    """`kinds` replace the guessed ones. Keys that the source lacks are passed over."""
    view, known = View(source), MODALITIES.names()
    view.keys = keys = dict(source.keys)
    for key, kind in kinds.items():
        require(kind in known, f"data.kinds: there is no kind '{kind}'. {suggest(kind, known)}")
        if (info := keys.get(key)) and info.kind != kind:
            holds = "numbers" if info.is_numeric else f"{info.dtype} of shape {info.shape}"
            require(info.is_numeric and kind != "text", f"'{key}' holds {holds}, so data.kinds cannot make it {kind}.")
            keys[key] = replace(info, declared_kind=kind)
    return view


def _sliced(info: KeyInfo, columns: slice) -> KeyInfo:
    shape = (*info.shape[:-1], len(range(info.shape[-1])[columns])) if info.shape else ()
    return KeyInfo(shape, info.dtype, metres=info.metres)


def _side_by_side(infos: Sequence[KeyInfo]) -> KeyInfo:
    return KeyInfo((sum(math.prod(info.shape) for info in infos),), np.result_type(*(info.dtype for info in infos)))


class StridedSource(View):
    """Frames 0, `stride`, 2 * `stride`, ... of each episode."""

    def __init__(self, source: EpisodeSource, stride: int) -> None:
        super().__init__(source)
        self._stride = stride
        self.episode_lengths = [-(-length // stride) for length in source.episode_lengths]
        self.fps = self.fps and self.fps / stride

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        stride = self._stride
        per_read = max(1, READ_BYTES // max(1, stride * frame_bytes(self.keys[key])))
        spans = [(first, min(first + per_read, stop) - 1) for first in range(start, stop, per_read)]
        reads = (self.source.read(key, episode, first * stride, last * stride + 1) for first, last in spans)
        return np.concatenate([frames[::stride].copy() for frames in reads])

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        files, location = super().origin(key, episode)
        return files, (location, "stride", self._stride)


class NamedSource(View):
    """Gives every episode one instruction."""

    def __init__(self, source: EpisodeSource, instruction: str) -> None:
        super().__init__(source)
        self.keys = {**source.keys, TASK: TEXT}
        self._instruction = instruction

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        return np.full(stop - start, self._instruction) if key == TASK else super().read(key, episode, start, stop)


class NextStateSource(View):
    """For a recording without actions: `action` is the vectors `keys`, side by side, `ahead` frames later.

    Each episode is that much shorter.
    """

    def __init__(self, source: EpisodeSource, keys: Sequence[str], ahead: int) -> None:
        super().__init__(source)
        check_keys(source, keys, "data.action_from", ("vector",))
        self._keys, self._ahead, self.default_actions = keys, ahead, [ACTION]
        self.episode_lengths = [max(1, length - ahead) for length in source.episode_lengths]
        self.keys = {**source.keys, ACTION: _side_by_side([source.keys[key] for key in keys])}
        self.aliases = {key: parts for key, parts in source.aliases.items() if key != ACTION}
        self.columns = {key: names for key, names in source.columns.items() if key != ACTION}
        if any(key in source.columns for key in keys):
            self.columns[ACTION] = column_names(source, keys)
        too_short = Problem("It has no next state.", Cause.LENGTH)
        gaps = {episode: too_short for episode, length in enumerate(source.episode_lengths) if length <= ahead}
        gaps |= {episode: gap for key in keys for episode, gap in source.gaps.get(key, {}).items()}
        self.gaps = {**source.gaps, ACTION: gaps}

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        if key == ACTION or SUCCESS.fullmatch(key):  # the outcome moves along, so that the last frame's is not lost
            ahead = min(self._ahead, self.source.episode_lengths[episode] - 1)
            start, stop = start + ahead, stop + ahead
        if key != ACTION:
            return self.source.read(key, episode, start, stop)
        return np.hstack(
            [self.source.read(each, episode, start, stop).reshape(stop - start, -1) for each in self._keys]
        )


def shifted(source: EpisodeSource, origins: Origins, action_keys: Sequence[str]) -> View:
    """Measured from the `origins`, which keeps the motion that float32 would lose in columns far from zero."""
    view = View(source)
    found = {key: np.array(origin) for key, origin in origins.items() if key in source.keys and key != ACTION}
    if ACTION in origins:
        ends = np.cumsum([joined_width(source, [key]) for key in action_keys])
        found |= dict(zip(action_keys, np.split(np.array(origins[ACTION]), ends[:-1]), strict=True))
    for key, origin in found.items():
        if origin.size == joined_width(source, [key]):  # a key of another width is refused later, with the cause
            view.keys = {**view.keys, key: replace(source.keys[key], dtype=np.dtype(float))}
            view.convert(key, partial(np.add, -origin.reshape(source.keys[key].shape)))
    return view


def choose_origins(ranges: Mapping[str, Mapping[int, Ranges]], action_keys: Sequence[str]) -> dict[str, list[float]]:
    """From each key's ranges by episode. A target gets the same origin as its state, so that they still compare."""
    totals = {key: Ranges.over(list(own.values())) for key, own in ranges.items() if own}
    if set(action_keys) <= totals.keys():
        totals[ACTION] = Ranges(*np.hstack([totals.pop(key) for key in action_keys]))
    origins, chosen = {}, list[float]()
    for key, total in totals.items():
        origin = np.zeros(len(total.low))
        for column in np.flatnonzero(total.lost_in_float32):
            middle = float(np.round((total.low[column] + total.high[column]) / 2))
            origin[column] = next((each for each in chosen if abs(each - middle) <= total.span[column] + 1), middle)
            chosen.append(origin[column])
        if origin.any():
            origins[key] = origin.tolist()
    return origins
