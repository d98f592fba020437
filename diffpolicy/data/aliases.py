"""The user's word on a dataset's keys: `data.aliases` adds names, and `data.kinds` replaces the guessed kind."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.problems import Problem
from diffpolicy.data.source import EpisodeSource, View
from diffpolicy.registry import MODALITIES
from diffpolicy.utils.errors import require, suggest
from diffpolicy.utils.text import split_columns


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
            width = sum(math.prod(info.shape) for info in infos)
            self.keys[alias] = KeyInfo((width,), np.result_type(*(info.dtype for info in infos)))
        names = [name for key, columns in parts for name in self.columns.get(key, [])[columns]]
        if names and len(names) == math.prod(self.keys[alias].shape):
            self.columns[alias] = names


def with_kinds(source: EpisodeSource, kinds: Mapping[str, str]) -> EpisodeSource:
    """Keys that the source lacks are passed over."""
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
