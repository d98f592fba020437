"""One pass over a dataset, which collects its statistics and anomalies."""

import math
import re
from collections import Counter
from contextlib import suppress

import numpy as np

from diffpolicy.data.problems import Problem
from diffpolicy.data.selection import choose_action_keys, choose_obs_keys
from diffpolicy.data.source import EpisodeSource
from diffpolicy.inspection.sampling import SafeReader, Span, choose_spans, spread
from diffpolicy.inspection.vector_stats import Anomaly, VectorStats, idle_spans
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import UserError

TIMESTAMP = re.compile(r"(.*[._/])?timestamps?", re.IGNORECASE)
MAX_INTERVAL = 1.75  # times the usual interval between frames
PROBED_EPISODES = 6
IDLE_FRAMES = 20  # stands for a second where the rate is unknown
MAX_TEXTS = 1000


class Scan:
    """Counts cover the whole dataset. Ranges and findings cover `spans`, which is all of it unless it is huge."""

    def __init__(self, source: EpisodeSource, all_episodes: bool = False) -> None:
        self.source = source
        self.reader = SafeReader(source)
        self.frames = int(sum(source.episode_lengths))
        self.spans = choose_spans(source, all_episodes)
        self.frames_read = sum(span.stop - span.start for span in self.spans)

        self.action_keys: list[str] = []
        self.obs_keys: list[str] = []
        self.skipped: dict[str, str] = {}
        self.selection_error = ""
        """Why training finds no action or no observation by itself."""
        try:
            self.action_keys = choose_action_keys(source, None)
            self.obs_keys, self.skipped = choose_obs_keys(source, None, self.action_keys)
        except UserError as error:
            self.selection_error = str(error)

        self.vectors = {key: VectorStats(math.prod(source.keys[key].shape)) for key in self.keys_of("vector")}
        self.texts: dict[str, Counter[str]] = {key: Counter() for key in self.keys_of("text")}
        self.idle: list[Span] = []
        self.uneven_timestamps: dict[str, list[Anomaly]] = {}
        """For each timestamp key, the first frame of a span that comes late, or no later than the one before."""
        self.sensor_keys = [
            key for key, info in source.keys.items() if info.modality and info.modality.group != "vectors"
        ]
        """Cameras, point clouds and the like, of which only a few frames are read."""
        self.frame_ranges: dict[str, tuple[float, float]] = {}
        self.dead_sensors: dict[tuple[str, str], list[int]] = {}
        """(Key, what is wrong) -> episodes."""
        episodes = range(len(source.episode_lengths))
        self.probed = episodes if all_episodes else spread(episodes, PROBED_EPISODES)

        with progress("Inspecting", 2 * len(self.spans) + len(self.probed)) as advance:
            for visit in (self._measure, self._find_anomalies):  # the second pass needs the ranges
                for span in self.spans:
                    visit(span)
                    advance()
            for episode in self.probed:
                for key in self.sensor_keys:
                    self._probe(key, episode)
                advance()

    @property
    def used_keys(self) -> list[str]:
        return self.action_keys + self.obs_keys

    def keys_of(self, *kinds: str) -> list[str]:
        return [key for key, info in self.source.keys.items() if info.kind in kinds]

    def column_name(self, key: str, column: int) -> str:
        with suppress(LookupError):
            return str(self.source.columns[key][column])
        return str(column)

    def _measure(self, span: Span) -> None:
        for key, columns in self.vectors.items():
            if (values := self.reader.columns(key, span)) is not None:
                columns.add(span, values)
                if TIMESTAMP.fullmatch(key) and values.shape[1] == 1 and len(values) > 2:
                    self._check_timestamps(key, span, np.diff(values[:, 0]))
        for key, counts in self.texts.items():
            if span.start == 0 and (texts := self.reader.read(key, span)) is not None:
                counts.update(
                    text for text in dict.fromkeys(texts.tolist()) if text in counts or len(counts) < MAX_TEXTS
                )

    def _check_timestamps(self, key: str, span: Span, intervals: np.ndarray) -> None:
        usual = np.median(intervals)
        if usual > 0 and (wrong := (intervals <= 0) | (intervals > MAX_INTERVAL * usual)).any():
            step = int(wrong.argmax())
            self.uneven_timestamps.setdefault(key, []).append(
                Anomaly(span.episode, span.start + step + 1, 0, intervals[step] / usual)
            )

    def _find_anomalies(self, span: Span) -> None:
        read = [(self.vectors[key], self.reader.columns(key, span)) for key in self.used_keys if key in self.vectors]
        whole = [(columns, values) for columns, values in read if values is not None]
        for columns, values in whole:
            columns.find_jumps(span, values)
        if len(whole) == len(read):
            self.idle += idle_spans(span, whole, max(8, round(self.source.fps or IDLE_FRAMES)))

    def _probe(self, key: str, episode: int) -> None:
        """The first, middle and last frame: a video that is cut short fails on the last."""
        numbers = spread(range(self.source.episode_lengths[episode]), 3)
        frames = [f[0] for n in numbers if (f := self.reader.read(key, Span(episode, n, n + 1))) is not None]
        finite = [values for frame in frames if (values := frame[np.isfinite(frame)]).size]
        for values in finite:
            low, high = self.frame_ranges.get(key, (math.inf, -math.inf))
            self.frame_ranges[key] = min(low, float(values.min())), max(high, float(values.max()))
        if frames and (reason := self.source.keys[key].modality.fault(np.stack(frames))):
            self.reader.failures.setdefault(key, {}).setdefault(episode, Problem(reason))
            return
        faults = {
            "has a blank frame": len(finite) < len(frames) or any(values.min() == values.max() for values in finite),
            "never changes": len(frames) == 3 and all(np.array_equal(frames[0], frame) for frame in frames[1:]),
        }
        if fault := next((name for name, found in faults.items() if found), None):
            self.dead_sensors.setdefault((key, fault), []).append(episode)
