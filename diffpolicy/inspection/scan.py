"""One pass over a dataset, which collects its ranges, and where it is not finite, jumps or stands still."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from diffpolicy.data.problems import Fault, Problem
from diffpolicy.data.selection import OBJECT_STATE_REASON, choose_action_keys, choose_obs_keys, object_state
from diffpolicy.data.source import EpisodeSource
from diffpolicy.inspection.cameras import (
    GOAL_IMAGE,
    Camera,
    check_camera,
    frames_in_a_second,
    grey_images,
    summarise,
    watch,
)
from diffpolicy.inspection.sampling import SafeReader, Span, choose_spans, evenly_spaced, runs
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import UserError

CONSTANT_RANGE = 1e-6  # as for the normaliser
JUMP_SHARE = 0.25  # of the column's range
JITTER = 0.1  # a step below this, and below this share of the key's wider ranges, is a resting joint's and no jump
JUMP_FACTOR = 10  # times the episode's usual step
USUAL_STEP = 0.9  # a quantile of the steps that are not zero
IDLE_SHARE = 0.01  # of the column's range, within the shortest idle span
NOISE_SHARE = 0.05  # a column whose mean step is this much of its range tells nothing about standing still
TIMESTAMP = re.compile(r"(.*[._/])?timestamps?", re.IGNORECASE)
MAX_INTERVAL = 1.75  # times the usual interval between frames
PROBED_EPISODES = 6
REPEATS = 6  # frames
MAX_TEXTS = 1000
SHORT_EPISODE = 16  # the default horizon
CUT_OFF = 0.2  # of the median episode's length


class Anomaly(NamedTuple):
    episode: int
    frame: int
    column: int
    size: float = 0.0


class VectorStats:
    """Statistics of the finite values in each column of one key."""

    def __init__(self, width: int) -> None:
        self.low, self.high = np.full(width, np.nan), np.full(width, np.nan)
        self.frames = self.bad_frames = 0
        self.not_finite: dict[int, Anomaly] = {}
        """The first in each episode."""
        self.jumps: list[Anomaly] = []
        """The largest of each column in each span."""
        self._path_length = np.zeros(width)

    def add(self, span: Span, values: np.ndarray) -> None:
        """`values` (frames, columns)."""
        self.low = np.fmin(self.low, np.fmin.reduce(values))
        self.high = np.fmax(self.high, np.fmax.reduce(values))
        self._path_length += np.nansum(np.abs(np.diff(values, axis=0)), axis=0)
        self.frames += len(values)
        if (bad := np.isnan(values)).any():
            self.bad_frames += int(bad.any(axis=1).sum())
            frame, column = divmod(int(bad.argmax()), bad.shape[1])
            self.not_finite.setdefault(span.episode, Anomaly(span.episode, span.start + frame, column))

    @property
    def range(self) -> np.ndarray:
        return self.high - self.low

    @property
    def constant(self) -> np.ndarray:
        return self.range <= CONSTANT_RANGE

    @property
    def smooth(self) -> np.ndarray:
        return ~self.constant & (self._path_length <= NOISE_SHARE * self.range * self.frames)

    def travel(self, values: np.ndarray) -> np.ndarray:
        """The share of its range that each smooth column covers in `values`."""
        return np.asarray(np.ptp(values[:, self.smooth], axis=0) / self.range[self.smooth])

    def find_jumps(self, span: Span, values: np.ndarray) -> None:
        """Once the ranges are known. A column that only ever switches, as a gripper's command does, has none."""
        if len(values) < 3 or not (varying := self.range > CONSTANT_RANGE).any():
            return
        steps = np.nan_to_num(np.abs(np.diff(values, axis=0)))
        largest = steps.max(axis=0)
        floor = JITTER * min(1.0, np.quantile(self.range[varying], 0.75, method="lower"))
        suspects = np.flatnonzero(varying & (largest > np.maximum(JUMP_SHARE * self.range, floor)))
        for column in sorted(suspects, key=lambda column: -largest[column] / self.range[column]):
            moves = steps[steps[:, column] > 0, column]
            if largest[column] > JUMP_FACTOR * np.quantile(moves, USUAL_STEP, method="lower"):
                frame = span.start + int(steps[:, column].argmax()) + 1
                self.jumps.append(Anomaly(span.episode, frame, int(column), float(largest[column])))


def idle_spans(span: Span, keys: Sequence[tuple[VectorStats, np.ndarray]], shortest: int) -> list[Span]:
    """Where nothing in `keys`, each with its values in the span, moves for at least `shortest` frames."""
    if not any(columns.smooth.any() for columns, _ in keys) or span.stop - span.start < shortest:
        return []
    low = high = np.hstack([values[:, columns.smooth] / columns.range[columns.smooth] for columns, values in keys])
    window = 1
    while window < shortest:  # doubles the window over which each row holds the extremes
        shift = min(window, shortest - window)
        low, high = np.minimum(low[:-shift], low[shift:]), np.maximum(high[:-shift], high[shift:])
        window += shift
    still = (high - low <= IDLE_SHARE).all(axis=1)
    covered = np.convolve(still, np.ones(shortest)) > 0
    return [Span(span.episode, span.start + run.start, span.start + run.stop) for run in runs(covered)]


class Scan:
    """Counts cover the whole dataset. Ranges and findings cover `spans`, which is all of it unless it is huge."""

    def __init__(self, source: EpisodeSource, all_episodes: bool = False) -> None:
        self.source, self.all_episodes = source, all_episodes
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
        hidden = object_state(source, self.obs_keys)  # as training does
        self.skipped |= dict.fromkeys(hidden, OBJECT_STATE_REASON)
        self.obs_keys = [key for key in self.obs_keys if key not in hidden]

        self.vectors = {key: VectorStats(math.prod(source.keys[key].shape)) for key in self.keys_of("vector")}
        self.texts: dict[str, Counter[str]] = {key: Counter() for key in self.keys_of("text")}
        self.second = frames_in_a_second(source)
        """In frames."""
        self.idle: list[Span] = []
        shortest = min(SHORT_EPISODE, CUT_OFF * float(np.median(source.episode_lengths)))
        cut_off = [episode for episode, length in enumerate(source.episode_lengths) if length < shortest]
        self.failed_recordings: dict[str, list[int]] = {"cut off": cut_off, "never moves": [], "state stuck": []}
        self.uneven_timestamps: dict[str, list[Anomaly]] = defaultdict(list)
        """For each timestamp key, the first frame of a span that comes late, or no later than the one before."""
        self.sensor_keys = [
            key for key, info in source.keys.items() if info.modality and info.modality.group != "vectors"
        ]
        """Cameras, point clouds and the like, of which a few frames are probed."""
        self.frame_ranges: dict[str, tuple[float, float]] = {}
        self.dead_sensors: dict[tuple[str, str], list[int]] = defaultdict(list)
        """(Key, what is wrong) -> episodes."""
        self.cameras: dict[str, Camera] = {}
        """Those whose probed episodes were watched whole: all, or else those whose probes looked wrong."""
        suspects = set(self.keys_of("image") if all_episodes else ())
        episodes = range(len(source.episode_lengths))
        self.probed = episodes if all_episodes else evenly_spaced(episodes, PROBED_EPISODES)

        with progress("Inspecting", 2 * len(self.spans) + len(self.probed)) as advance:
            for visit in (self._measure, self._find_anomalies):  # the second pass needs the ranges
                for span in self.spans:
                    visit(span)
                    advance()
            for episode in self.probed:
                suspects |= {key for key in self.sensor_keys if self._probe(key, episode)}
                advance()
        # What most episodes do is the nature of the data.
        self.failed_recordings = {
            failure: found for failure, found in self.failed_recordings.items() if 0 < len(found) < len(self.spans) / 2
        }
        for key in self.keys_of("image", "depth"):
            if key in suspects and not GOAL_IMAGE.search(key):
                self._watch(key)

    @property
    def used_keys(self) -> list[str]:
        return self.action_keys + self.obs_keys

    def keys_of(self, *kinds: str) -> list[str]:
        return [key for key, info in self.source.keys.items() if info.kind in kinds]

    def unusable(self, key: str) -> set[int]:
        """The episodes in which training would refuse the key."""
        declared = [episode for episode, gap in self.source.gaps.get(key, {}).items() if isinstance(gap, Fault)]
        not_finite = self.vectors[key].not_finite if key in self.vectors else ()
        return {*declared, *self.reader.failures.get(key, ()), *not_finite}

    def lost(self, keys: Sequence[str]) -> set[int]:
        """The episodes in which one of the keys is unusable or absent."""
        return {episode for key in keys for episode in (*self.unusable(key), *self.source.gaps.get(key, ()))}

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
                distinct = dict.fromkeys(texts.tolist())
                counts.update(text for text in distinct if text in counts or len(counts) < MAX_TEXTS)

    def _check_timestamps(self, key: str, span: Span, intervals: np.ndarray) -> None:
        usual = np.median(intervals)
        if usual > 0 and (wrong := (intervals <= 0) | (intervals > MAX_INTERVAL * usual)).any():
            step = int(wrong.argmax())
            self.uneven_timestamps[key].append(Anomaly(span.episode, span.start + step + 1, 0, intervals[step] / usual))

    def _find_anomalies(self, span: Span) -> None:
        keys = [key for key in self.used_keys if key in self.vectors]
        read = {key: values for key in keys if (values := self.reader.columns(key, span)) is not None}
        for key, values in read.items():
            self.vectors[key].find_jumps(span, values)
        if len(read) == len(keys):
            self.idle += idle_spans(span, [(self.vectors[key], values) for key, values in read.items()], self.second)
            if self.second <= span.stop - span.start == self.source.episode_lengths[span.episode]:
                self._check_movement(span.episode, read)

    def _check_movement(self, episode: int, read: dict[str, np.ndarray]) -> None:
        state, action = (
            np.hstack([[], *(self.vectors[key].travel(read[key]) for key in keys if key in read)])
            for keys in (self.obs_keys, self.action_keys)
        )
        if len(state) < 2 or not len(action):  # a lone gripper may well rest
            return
        if max(state.max(), action.max()) <= IDLE_SHARE:
            self.failed_recordings["never moves"].append(episode)
        elif state.max() == 0:
            self.failed_recordings["state stuck"].append(episode)

    def _probe(self, key: str, episode: int) -> bool:
        """Whether the first, middle and last frame call for watching it whole. A short video fails on the last."""
        numbers = evenly_spaced(range(self.source.episode_lengths[episode]), 3)
        frames = [f[0] for n in numbers if (f := self.reader.read(key, Span(episode, n, n + 1))) is not None]
        finite = [values for frame in frames if (values := frame[np.isfinite(frame)]).size]
        for values in finite:
            low, high = self.frame_ranges.get(key, (math.inf, -math.inf))
            self.frame_ranges[key] = min(low, float(values.min())), max(high, float(values.max()))
        if not frames:
            return False
        info = self.source.keys[key]
        if reason := info.modality.fault(np.stack(frames)):
            self.reader.failures.setdefault(key, {}).setdefault(episode, Problem(reason))
            return False
        is_blank = len(finite) < len(frames) or any(values.min() == values.max() for values in finite)
        is_constant = len(frames) == 3 and all(np.array_equal(frames[0], frame) for frame in frames[1:])
        if info.kind == "image":  # whether its frames may repeat takes the whole video to tell
            holds, black = summarise(grey_images(np.stack(frames), info))
            is_suspect = black.any() or len(holds) < len(frames) or self._repeats(key, episode)
            is_blank, is_constant = is_blank and not black.any(), False
        else:
            is_suspect = info.kind == "depth" and not is_constant and self._repeats(key, episode)
        if is_blank or is_constant:
            self.dead_sensors[key, "has a blank frame" if is_blank else "never changes"].append(episode)
        return bool(is_suspect)

    def _repeats(self, key: str, episode: int) -> bool:
        """Whether a few frames in the middle show one image, as a very slow camera's do."""
        length, info = self.source.episode_lengths[episode], self.source.keys[key]
        frames = self.reader.frames(key, Span(episode, length // 2, min(length, length // 2 + REPEATS)))
        return frames is not None and len(summarise(grey_images(frames, info)).holds) <= len(frames) // 2

    def _watch(self, key: str) -> None:
        if footage := watch(self.reader, key, self.probed):
            state_keys = [name for name in self.obs_keys if name in self.vectors]
            camera = check_camera(footage, partial(self._path, state_keys or self.action_keys), self.second)
            # Exact repeats tell a rate, but not a freeze from a simulator's still scene.
            self.cameras[key] = Camera([], camera.rate) if self.source.keys[key].kind == "depth" else camera

    def _path(self, keys: Sequence[str], episode: int) -> np.ndarray:
        """(frames, columns), each over its range: the smooth ones, if any are. What is unreadable stands still."""
        span = Span(episode, 0, self.source.episode_lengths[episode])
        parts, any_smooth = [np.empty((span.stop, 0))], any(self.vectors[key].smooth.any() for key in keys)
        for key in keys:
            stats, values = self.vectors[key], self.reader.columns(key, span)
            if values is None or np.isnan(values).any():
                values = np.zeros((span.stop, len(stats.range)))
            chosen = stats.smooth if any_smooth else stats.range > CONSTANT_RANGE
            parts.append(values[:, chosen] / stats.range[chosen])
        return np.hstack(parts)
