"""One pass over a dataset, which collects its statistics and anomalies."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from diffpolicy.data.problems import Fault, Problem
from diffpolicy.data.selection import OBJECT_STATE_REASON, choose_action_keys, choose_obs_keys, object_state
from diffpolicy.data.source import EpisodeSource
from diffpolicy.inspection.cameras import GOAL_IMAGE, Camera, check_camera, frames_in_a_second
from diffpolicy.inspection.footage import grey_images, read_footage, summarise
from diffpolicy.inspection.sampling import SafeReader, Span, choose_spans, evenly_spaced
from diffpolicy.inspection.vector_stats import CONSTANT_RANGE, IDLE_SHARE, Anomaly, VectorStats, idle_spans
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.parallel import in_parallel
from diffpolicy.utils.text import printable

TIMESTAMP = re.compile(r"(.*[._/])?timestamps?", re.IGNORECASE)
MAX_INTERVAL = 1.75  # times the usual interval between frames
PROBED_EPISODES = 6
REPEATS = 6  # frames
MAX_TEXTS = 1000
SHORT_EPISODE = 16  # the default horizon
CUT_OFF = 0.2  # of the median episode's length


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
        self.failed_recordings: dict[str, list[int]] = {
            "cut off": self._cut_off(),
            "never moves": [],
            "state stuck": [],
        }
        self.uneven_timestamps: dict[str, list[Anomaly]] = {}
        """For each timestamp key, the first frame of a span that comes late, or no later than the one before."""
        self.sensor_keys = [
            key for key, info in source.keys.items() if info.modality and info.modality.group != "vectors"
        ]
        """Cameras, point clouds and the like, of which a few frames are probed."""
        self.frame_ranges: dict[str, tuple[float, float]] = {}
        self.dead_sensors: dict[tuple[str, str], list[int]] = {}
        """(Key, what is wrong) -> episodes."""
        self.cameras: dict[str, Camera] = {}
        """Those whose probed episodes were watched whole: all, or else those whose probes looked wrong."""
        self._suspects: set[str] = set()
        episodes = range(len(source.episode_lengths))
        self.probed = episodes if all_episodes else evenly_spaced(episodes, PROBED_EPISODES)

        with progress("Inspecting", 2 * len(self.spans) + len(self.probed)) as advance:
            for visit in (self._measure, self._find_anomalies):  # the second pass needs the ranges
                for span in self.spans:
                    visit(span)
                    advance()
            for episode in self.probed:
                for key in self.sensor_keys:
                    self._probe(key, episode)
                advance()
        # What most episodes do is the nature of the data.
        self.failed_recordings = {
            failure: found for failure, found in self.failed_recordings.items() if 0 < len(found) < len(self.spans) / 2
        }
        for key in self.keys_of("image", "depth"):
            if (key in self._suspects or (all_episodes and source.keys[key].kind == "image")) and not GOAL_IMAGE.search(
                key
            ):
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

    def column_name(self, key: str, column: int) -> str:
        with suppress(LookupError):
            return str(self.source.columns[key][column])
        return str(column)

    def _cut_off(self) -> list[int]:
        lengths = self.source.episode_lengths
        shortest = min(SHORT_EPISODE, CUT_OFF * float(np.median(lengths)))
        return [episode for episode, length in enumerate(lengths) if length < shortest]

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

    def _probe(self, key: str, episode: int) -> None:
        """The first, middle and last frame: a video that is cut short fails on the last."""
        numbers = evenly_spaced(range(self.source.episode_lengths[episode]), 3)
        frames = [f[0] for n in numbers if (f := self.reader.read(key, Span(episode, n, n + 1))) is not None]
        finite = [values for frame in frames if (values := frame[np.isfinite(frame)]).size]
        for values in finite:
            low, high = self.frame_ranges.get(key, (math.inf, -math.inf))
            self.frame_ranges[key] = min(low, float(values.min())), max(high, float(values.max()))
        if not frames:
            return
        info = self.source.keys[key]
        if reason := info.modality.fault(np.stack(frames)):
            self.reader.failures.setdefault(key, {}).setdefault(episode, Problem(reason))
            return
        is_blank = len(finite) < len(frames) or any(values.min() == values.max() for values in finite)
        is_constant = len(frames) == 3 and all(np.array_equal(frames[0], frame) for frame in frames[1:])
        if info.kind == "image":  # whether its frames may repeat takes the whole video to tell
            holds, black = summarise(grey_images(np.stack(frames), info))
            if black.any() or len(holds) < len(frames) or self._repeats(key, episode):
                self._suspects.add(key)
            is_blank, is_constant = is_blank and not black.any(), False
        elif info.kind == "depth" and not is_constant and self._repeats(key, episode):
            self._suspects.add(key)
        if is_blank or is_constant:
            self.dead_sensors.setdefault((key, "has a blank frame" if is_blank else "never changes"), []).append(
                episode
            )

    def _repeats(self, key: str, episode: int) -> bool:
        """Whether a few frames in the middle show one image, as a very slow camera's do."""
        length = self.source.episode_lengths[episode]
        frames = self.reader.frames(key, Span(episode, length // 2, min(length, length // 2 + REPEATS)))
        return (
            frames is not None and len(summarise(grey_images(frames, self.source.keys[key])).holds) <= len(frames) // 2
        )

    def _watch(self, key: str) -> None:
        read = in_parallel(f"Watching {printable(key)}", partial(read_footage, self.reader, key), self.probed)
        if footage := {episode: each for episode, each in zip(self.probed, read, strict=True) if each}:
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
