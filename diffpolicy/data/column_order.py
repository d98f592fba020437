"""Matches columns by the names that their files give them."""

import math
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from diffpolicy.data.problems import Conflict, Problem
from diffpolicy.data.source import EpisodeSource, View
from diffpolicy.robot.detection import NAME_SUFFIX
from diffpolicy.utils.text import listed


class ColumnNames(NamedTuple):
    """Those of a trained policy, as far as it knows them."""

    observations: Mapping[str, Sequence[str]]
    actions: Sequence[str]
    origins: Mapping[str, Sequence[float]] = MappingProxyType({})
    sentences: Collection[str] = ()
    action_dim: int | None = None


class ReorderedSource(View):
    """A source with each key's columns in the order of `wanted`, which is `owner`'s. `problems` says what was found."""

    def __init__(self, source: EpisodeSource, wanted: Mapping[str, Sequence[str]], owner: object) -> None:
        super().__init__(source)
        self.columns: dict[str, list[str]] = dict(self.columns)
        self.problems: list[Problem] = []
        self._orders: dict[str, list[int]] = {}
        for key, names in source.columns.items():
            ours, theirs = plain_names(names), plain_names(wanted.get(key, ()))
            if ours == theirs or len(ours) != len(theirs) or set(ours).isdisjoint(theirs):
                continue
            if sorted(ours) == sorted(set(theirs)):
                self._orders[key] = [ours.index(name) for name in theirs]
                self.columns[key] = [names[column] for column in self._orders[key]]
                found = f"in another order. They are reordered by name, as in {owner}: {listed(self.columns[key])}."
                self.problems.append(Problem(f"{self.path} names the columns of '{key}' {found}"))
            else:
                pairs = [f"{a} for {b}" for a, b, x, y in zip(names, wanted[key], ours, theirs, strict=True) if x != y]
                found = f"unlike {owner}. They are taken by position, {listed(pairs)}: check that."
                is_shifted = any(x != y and x in theirs for x, y in zip(ours, theirs, strict=True))
                kind = Conflict if is_shifted else Problem  # and not merely renamed
                self.problems.append(kind(f"{self.path} names the columns of '{key}' {found}"))
        self.aliases = {key: parts for key, parts in self.aliases.items() if key not in self._orders}

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        values = self.source.read(key, episode, start, stop)
        if order := self._orders.get(key):
            return values.reshape(len(values), -1)[:, order].reshape(values.shape)
        return values


class QuotedSource(View):
    """LIBERO stores its instructions in quotes, and earlier releases' policies learnt them so."""

    def __init__(self, source: EpisodeSource, quoted: Mapping[str, str]) -> None:
        super().__init__(source)
        self._quoted = quoted

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        values = self.source.read(key, episode, start, stop)
        return np.array([self._quoted.get(each, each) for each in values]) if self.keys[key].kind == "text" else values


def plain_names(names: Sequence[str]) -> list[str]:
    """`Elbow.pos` is `elbow`, unless that would make two names one."""
    plain = [NAME_SUFFIX.sub("", name.lower()) for name in names]
    return plain if len(set(plain)) == len(plain) else list(names)


def in_policy_order(source: EpisodeSource, order: ColumnNames, action_keys: Sequence[str]) -> EpisodeSource:
    wanted, start = dict(order.observations), 0
    for key in action_keys:
        wanted[key] = order.actions[start : (start := start + math.prod(source.keys[key].shape))]
    if quoted := {plain: each for each in order.sentences if (plain := each.strip('"')) not in order.sentences}:
        source = QuotedSource(source, quoted)
    return ReorderedSource(source, wanted, "the policy, whose order the robot must keep to")
