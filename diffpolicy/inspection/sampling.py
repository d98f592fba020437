"""Opens a dataset, reads a bounded and evenly spread sample of it, and records read errors instead of raising them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from diffpolicy.config.settings import DataSettings
from diffpolicy.data.arrays import Episodes
from diffpolicy.data.formats import open_source, task_folders
from diffpolicy.data.problems import Cause, Problem, as_problem
from diffpolicy.data.selection import ACTION_NAMES
from diffpolicy.data.source import EpisodeSource, View
from diffpolicy.utils.console import silenced
from diffpolicy.utils.errors import UserError

MAX_SPANS = 1000
MAX_NUMBERS = 20_000_000
NUMBERS_PER_SPAN = 1_000_000

Item = TypeVar("Item")


class Span(NamedTuple):
    """Frames of an episode: all of them, unless it is very long."""

    episode: int
    start: int
    stop: int


class SafeReader:
    def __init__(self, source: EpisodeSource) -> None:
        self.source = source
        self.failures: dict[str, dict[int, Problem]] = {}
        """Key -> episode -> problem, beyond the gaps that the source declares."""

    def read(self, key: str, span: Span) -> np.ndarray | None:
        if span.episode in self.source.gaps.get(key, ()):
            return None
        try:
            values = self.source.read(key, *span)
            if values.shape == (expected := (span.stop - span.start, *self.source.keys[key].shape)):
                return values
            reason = Problem(f"Its shape is {values.shape} where {expected} is expected.", Cause.SHAPE)
        except UserError as error:
            reason = as_problem(error)
        self.failures.setdefault(key, {}).setdefault(span.episode, reason)
        return None

    def frames(self, key: str, span: Span) -> np.ndarray | None:
        """A sensor's, unless training would refuse them."""
        frames = self.read(key, span)
        if frames is not None and (reason := self.source.keys[key].modality.fault(frames)):
            self.failures.setdefault(key, {}).setdefault(span.episode, Problem(reason))
            return None
        return frames

    def columns(self, key: str, span: Span) -> np.ndarray | None:
        """(frames, columns) in float64, with NaN for whatever is not finite in training's float32."""
        if (values := self.read(key, span)) is None:
            return None
        values = values.reshape(len(values), -1).astype(np.float64)
        return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)


def open_data(data: str | Path | Episodes) -> EpisodeSource:
    """Whatever `data.path` takes. A folder with a dataset for each task is joined and numbered as in training."""
    if not task_folders(data):
        return open_source(data)
    from diffpolicy.data.dataset import open_sources  # late, since it needs torch
    from diffpolicy.data.joining import JoinedSource

    with silenced():
        sources, _ = open_sources(DataSettings(screen=False), data, View, (), None)
    joined = JoinedSource(sources)
    joined.problems += [Problem(f"In {each.path.name}: {problem}") for each in sources for problem in each.problems]
    for key, reason in joined.left_out.items():
        if key not in (*joined.not_observed, *ACTION_NAMES):
            joined.problems.append(Problem(f"Training leaves out '{key}', which the tasks do not share. {reason}"))
    return joined


def choose_spans(source: EpisodeSource, all_episodes: bool) -> list[Span]:
    width = max(1, sum(math.prod(info.shape) for info in source.keys.values() if info.kind == "vector"))
    longest = max(1, NUMBERS_PER_SPAN // width)
    spans = [
        Span(episode, start, min(start + longest, length))
        for episode, length in enumerate(source.episode_lengths)
        for start in range(0, length, longest)
    ]
    if all_episodes:
        return spans
    count = MAX_SPANS
    while sum(span.stop - span.start for span in evenly_spaced(spans, count)) * width > MAX_NUMBERS:
        count = count * 9 // 10
    return evenly_spaced(spans, count)


def evenly_spaced(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, at even intervals from the first to the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(count, len(items)))]


def runs(mask: np.ndarray) -> list[range]:
    """Where it is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
