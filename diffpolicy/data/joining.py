"""Brings datasets into line with one another or with a trained policy, matching their columns by name."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from diffpolicy.data.clocks import SAME_LOOP, rate_problem
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.pixels import probed_frames, probed_pixel_scale
from diffpolicy.data.problems import Cause, Conflict, Problem
from diffpolicy.data.source import EpisodeSource, View, rates_differ
from diffpolicy.robot.detection import NAME_SUFFIX
from diffpolicy.utils.text import listed


class JoinedSource(EpisodeSource):
    """The episodes of several sources, numbered on from one to the next, with the keys that all of them have.

    `left_out` has the reason for each key that is not shared.
    A camera that differs only in size is resized to the first source's, and named columns are put in its order.
    Depth is converted to its unit.
    """

    def __init__(self, sources: Sequence[EpisodeSource]) -> None:
        first, names = sources[0], {key: own for source in sources[::-1] for key, own in source.columns.items()}
        self.sources = [reordered(source, names, "the datasets before it") for source in sources]
        self._episodes = [(source, e) for source in self.sources for e in range(len(source.episode_lengths))]
        self.path, self.columns, self.default_actions = first.path, names, first.default_actions
        self.aliases = first.aliases
        self.format = " + ".join(dict.fromkeys(source.format for source in self.sources))
        self.episode_lengths = [source.episode_lengths[episode] for source, episode in self._episodes]
        self.not_observed = {key: why for source in self.sources for key, why in source.not_observed.items()}
        self.in_memory = any(source.in_memory for source in self.sources)
        self.problems: list[Problem] = [problem for source in self.sources for problem in source.problems]
        self.keys: dict[str, KeyInfo] = {}
        self.spoilt, self.refitted = self._renumbered("spoilt"), self._renumbered("refitted")
        self.left_out: dict[str, str] = {}
        self._scales: dict[tuple[str, View], float] = {}
        for key in dict.fromkeys(key for source in sources for key in source.keys):
            self._add_key(key)
        self.gaps: dict[str, dict[int, Problem]] = {
            key: gaps for key, gaps in self._renumbered("gaps").items() if key in self.keys
        }
        self.gaps |= {key: dict.fromkeys(range(len(self._episodes)), Problem(r)) for key, r in self.left_out.items()}
        rates = sorted({source.fps for source in self.sources if source.fps})
        if rates and rates_differ(rates[0], rates[-1]):
            found = " and ".join(f"{rate:g}" for rate in rates)
            message = f"The datasets were recorded at {found} frames a second, so their time steps differ."
            self.problems.append(rate_problem(rates[0], rates[-1], f"{message} Resample them to one rate."))
        if not rates or rates[-1] / rates[0] <= SAME_LOOP:
            self.fps = first.fps or (rates[0] if rates else None)

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        source, index = self._episodes[episode]
        values, info = source.read(key, index, start, stop), self.keys[key]
        if info.kind == "vector":
            return values.reshape(-1, *info.shape).astype(info.dtype, copy=False)
        if scale := self._scales.get((key, source)):
            is_too_far = values == np.iinfo(np.uint16).max  # which only that type marks so
            return np.where(is_too_far, 0, values * np.float32(scale)).astype(np.float32).reshape(-1, *info.shape)
        if source.keys[key].shape != info.shape:
            import torch  # `inspect` starts without it

            from diffpolicy.core import resize

            frames = torch.tensor(values).movedim(-1, 1)
            return resize(frames, (info.shape[0], info.shape[1])).movedim(1, -1).contiguous().numpy()
        return values

    def label(self, episode: int) -> str:
        source, index = self._episodes[episode]
        return f"{source.label(index)} of {source.path.name} (number {episode})"

    def origin(self, key: str, episode: int) -> tuple[Sequence[Path], object]:
        source, index = self._episodes[episode]
        files, location = source.origin(key, index)
        return files, (location, self._scales[key, source]) if (key, source) in self._scales else location

    def _renumbered(self, member: str) -> dict[str, dict[int, Any]]:
        """The sources' key -> episode -> value, with the episodes numbered as here."""
        found: dict[str, dict[int, Any]] = {}
        for number, (source, index) in enumerate(self._episodes):
            for key, values in getattr(source, member).items():
                if index in values:
                    found.setdefault(key, {})[number] = values[index]
        return found

    def _add_key(self, key: str) -> None:
        if lacking := [source for source in self.sources if key not in source.keys]:
            self.left_out[key] = f"{lacking[0].path} does not have it. If it has another name there, add data.aliases."
            return
        first, *others = infos = [source.keys[key] for source in self.sources]
        if all(info.kind == "vector" and (info.shape or (1,)) == (first.shape or (1,)) for info in infos):
            self.keys[key] = KeyInfo(first.shape, np.result_type(*(info.dtype for info in infos)))
        elif first.kind == "image" and len({probed_pixel_scale(source, key) for source in self.sources}) > 1:
            self.left_out[key] = "Its pixels run to 1 in some datasets and to 255 in others."
        elif all(info.kind == "depth" and info.image_shape == first.image_shape for info in infos):
            self._add_depth(key)
        elif all(info == first for info in others):
            self.keys[key] = first
        elif all(info.kind == "image" and (info.dtype, info.shape[-1]) == (np.uint8, 3) for info in infos):
            self.keys[key] = first
            message = f"'{key}' differs in size between the datasets. All is resized to {first.shape[:2]}."
            self.problems.append(Problem(message, Cause.SHAPE))
        else:
            source, info = next((s, i) for s, i in zip(self.sources, infos, strict=True) if i != first)
            self.left_out[key] = (
                f"It is {first.dtype} of shape {first.shape} in {self.path}, but {info.dtype} of shape {info.shape} "
                f"in {source.path}."
            )

    def _add_depth(self, key: str) -> None:
        first = self.keys[key] = self.sources[0].keys[key]
        scales = {source: _depth_scale(source, self.sources[0], key) for source in self.sources}
        for source, scale in scales.items():
            if scale != 1:
                found = f"'{key}' in {source.path} is in another unit than in {self.path}"
                self.problems.append(Problem(f"{found}, and is multiplied by {scale:g}.", Cause.METADATA))
        if len({(source.keys[key].shape, source.keys[key].dtype, scale) for source, scale in scales.items()}) > 1:
            self.keys[key] = replace(first, dtype=np.dtype(np.float32), declared_kind="depth")
            self._scales |= {(key, source): scale for source, scale in scales.items()}


def _depth_scale(source: EpisodeSource, first: EpisodeSource, key: str) -> float:
    """What turns a source's depths into the first's unit. Undeclared, only millimetres and metres are told apart."""
    if (ours := source.keys[key].metres) and (theirs := first.keys[key].metres):
        return ours / theirs
    ratio = _usual_depth(first, key) / _usual_depth(source, key)
    return 1000 if ratio > 100 else 0.001 if ratio < 0.01 else 1


def _usual_depth(source: EpisodeSource, key: str) -> float:
    """NaN if none is measured."""
    depths = np.concatenate([[], *(frame.ravel() for frame in probed_frames(source, key))])
    depths = depths[np.isfinite(depths) & (depths > 0)]
    return float(np.median(depths)) if depths.size else np.nan


class ColumnNames(NamedTuple):
    """Those of a trained policy, as far as it knows them."""

    observations: Mapping[str, Sequence[str]]
    actions: Sequence[str]
    origins: Mapping[str, Sequence[float]] = MappingProxyType({})
    sentences: Collection[str] = ()
    action_dim: int | None = None


def reordered(source: EpisodeSource, wanted: Mapping[str, Sequence[str]], owner: str) -> View:
    """With each key's columns in the order of `wanted`, which is `owner`'s. Its `problems` say what was found."""
    view, problems = View(source), []
    for key, names in source.columns.items():
        ours, theirs = _plain_names(names), _plain_names(wanted.get(key, ()))
        if ours == theirs or len(ours) != len(theirs) or set(ours).isdisjoint(theirs):
            continue
        found = f"{source.path} names the columns of '{key}'"
        if sorted(ours) == sorted(set(theirs)):
            order = [ours.index(name) for name in theirs]
            view.convert(key, partial(_in_order, order))
            view.columns = {**view.columns, key: [names[column] for column in order]}
            view.aliases = {alias: parts for alias, parts in view.aliases.items() if alias != key}
            remedy = f"They are reordered by name, as in {owner}: {listed(view.columns[key])}."
            problems.append(Problem(f"{found} in another order. {remedy}"))
        else:
            pairs = [f"{a} for {b}" for a, b, x, y in zip(names, wanted[key], ours, theirs, strict=True) if x != y]
            is_shifted = any(x != y and x in theirs for x, y in zip(ours, theirs, strict=True))
            kind = Conflict if is_shifted else Problem  # and not merely renamed
            problems.append(kind(f"{found} unlike {owner}. They are taken by position, {listed(pairs)}: check that."))
    view.problems = problems
    return view


def _in_order(order: list[int], values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)[:, order].reshape(values.shape)


def _plain_names(names: Sequence[str]) -> list[str]:
    """`Elbow.pos` is `elbow`, unless that would make two names one."""
    plain = [NAME_SUFFIX.sub("", name.lower()) for name in names]
    return plain if len(set(plain)) == len(plain) else list(names)


def in_policy_order(source: EpisodeSource, order: ColumnNames, action_keys: Sequence[str]) -> EpisodeSource:
    wanted, start = dict(order.observations), 0
    for key in action_keys:
        wanted[key] = order.actions[start : (start := start + math.prod(source.keys[key].shape))]
    view = View(source)
    # LIBERO stores its instructions in quotes, and earlier releases' policies learnt them so.
    if quoted := {plain: each for each in order.sentences if (plain := each.strip('"')) not in order.sentences}:
        for key in (key for key, info in source.keys.items() if info.kind == "text"):
            view.convert(key, lambda sentences: np.array([quoted.get(each, each) for each in sentences]))
    return reordered(view, wanted, "the policy, whose order the robot must keep to")
