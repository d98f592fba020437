"""Cuts a bag into episodes, and picks the message of each topic for each step. Times are in seconds.

Everything goes by when the recorder received it, which is one clock for all topics, and is also what a policy on
the robot would have had. Stamps that agree with that clock can only make an observation older.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from diffpolicy.data import limits
from diffpolicy.data.formats.rosbag.roles import BEGINS, ENDS, MIN_STEADY_RATE, Roles
from diffpolicy.data.formats.rosbag.signals import Signal
from diffpolicy.data.source import rates_differ

MAX_GAP, MAX_GAP_PERIODS = 0.5, 5  # of an observation: whichever is longer
MAX_SILENCE = 2.0  # of the commands; until then, the last one holds
MAX_BRIDGED = 3.5  # steps between two commands
MIN_STEADY_MESSAGES = 5

Span = tuple[float, float]

FAILS = re.compile(r"fail|abort|discard|cancel|unsucce", re.IGNORECASE)


class Timeline:
    def __init__(self, signals: Mapping[str, Signal], roles: Roles, fps: float) -> None:
        self._signals, self._roles, self._period = signals, roles, 1 / fps
        self.actions, self.observed = ([k for k in keys if k in signals] for keys in (roles.actions, roles.observed))
        self.steady = [key for key in self.actions + self.observed if self._is_steady(key)]
        candidates = self.steady or self.actions + self.observed
        candidates = [key for key in candidates if key in self.actions] or candidates
        self.lead = min(candidates, key=lambda key: (roles.kinds[key] == "camera", -len(roles.columns[key])))
        """The key whose messages the steps follow."""

    def gaps(self) -> Iterator[tuple[str, Span]]:
        """Where a topic that publishes steadily fell silent, and then came back."""
        for key in set(self.steady) - set(self.actions):
            times, period = self._signals[key].beats, 1 / self._signals[key].rate
            for n in np.flatnonzero(np.diff(times) > max(MAX_GAP, MAX_GAP_PERIODS * period)):
                yield key, (times[n] + 1.5 * period, times[n + 1])
        if self.lead in self.actions and self.lead in self.steady:
            times = np.sort(np.concatenate([self._signals[key].arrivals for key in self.actions]))
            for n in np.flatnonzero(np.diff(times) > MAX_SILENCE):
                yield self.lead, (times[n] + self._period / 2, times[n + 1])

    def spans(self, marked: Sequence[Span]) -> Iterator[Span]:
        """The parts of the `marked` spans in which every topic is there."""
        sensors = [self._signals[key] for key in self.steady if key not in self.actions]
        ends = [signal.beats[-1] + 1.5 / signal.rate for signal in sensors]
        if self.lead in self.actions or not ends:
            ends.append(max(self._signals[key].arrivals[-1] for key in self.actions or self.observed) + 1e-6)
        first, last = self._signals[self.lead].start, min(ends)
        if self.lead not in self.steady:
            first = max(self._signals[key].start for key in self.actions + self.observed)
        gaps = sorted(gap for _, gap in self.gaps())
        for start, stop in marked:
            start, stop = max(start, first), min(stop, last)
            for low, high in [*(gap for gap in gaps if gap[0] < stop), (stop, stop)]:
                if start < low:
                    yield start, low
                start = max(start, high)

    def messages(self, span: Span) -> dict[str, np.ndarray]:
        """Key -> for each step, the number of its message. No observation is newer than the step's action."""
        ticks, period = self._ticks(*span), self._period
        chosen, arrived_by, stamped_by = {}, ticks, np.full(len(ticks), np.inf)
        for key in self.actions:
            signal = self._signals[key]
            chosen[key] = found = signal.latest(ticks + period / 2)  # the same turn of the loop may send it later
            if key == self.lead and signal.rate * period > 0.9:
                beats = np.searchsorted(signal.beats, ticks).clip(max=len(signal.beats) - 1)
                following, after = signal.beats[beats], np.append(signal.beats, np.inf)[beats + 1]
                # A gripper may have a message of its own on this topic, just behind the arm's.
                turn_end = following + np.minimum(after - following, period) / 2
                # After a dropped command or two comes the next. In a longer pause, the last one holds.
                is_due = following - signal.arrivals[signal.latest(ticks)] < MAX_BRIDGED * period
                chosen[key] = found = np.where(is_due, signal.latest(np.maximum(turn_end, ticks)), found)
            is_fresh = signal.arrivals[found] > ticks - period / 2  # an older command is one that still holds
            arrived_by = np.where(is_fresh, np.minimum(arrived_by, signal.arrivals[found]), arrived_by)
            stamped_by = np.where(is_fresh, np.fmin(stamped_by, signal.trusted_stamps[found]), stamped_by)
        for key in self._signals.keys() & set(self._roles.signals) - chosen.keys():
            chosen[key] = self._signals[key].latest(arrived_by, stamped_by)
        is_whole = np.all([self._signals[key].is_known(chosen[key]) for key in self.actions + self.observed], axis=0)
        return {key: found[is_whole] for key, found in chosen.items()}

    def _is_steady(self, key: str) -> bool:
        """A single number, such as a gripper's command, is often sent only when it changes."""
        signal, kind = self._signals[key], self._roles.kinds[key]
        is_fast = signal.rate >= MIN_STEADY_RATE and len(signal.beats) >= MIN_STEADY_MESSAGES
        return signal.rate > 0 if kind == "camera" else is_fast and kind != "scalar"

    def _ticks(self, start: float, stop: float) -> np.ndarray:
        """At the lead's own rate, each of its messages is a step, so that jitter neither repeats nor skips one."""
        lead, period = self._signals[self.lead], self._period
        limits.check_limit("An episode of the bag", int((stop - start) / period), limits.MAX_EPISODE_FRAMES, "frames")
        beats = lead.beats[(start <= lead.beats) & (lead.beats < stop)]
        if self.lead not in self.steady or rates_differ(lead.rate, 1 / period) or not len(beats):
            return np.arange(start, stop, period)
        counts = np.maximum(1, np.diff(beats, append=stop) / period + 0.25).astype(int)
        steps_since_message = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return np.repeat(beats, counts) + period * steps_since_message


class Mark(NamedTuple):
    time: float
    opens: bool
    fails: bool


def marks_of(key: str, marker: Signal, texts: Sequence[str] | None, is_flag: bool) -> Iterator[Mark]:
    """`texts` are by number. Where a message has no words, the topic's name may say what it means."""
    values = marker.values(np.arange(len(marker.arrivals)), list(marker.names))[:, 0]
    name = key.rpartition("/")[2]
    # A state that is published over and over counts when it changes. One value, sent now and then, is an event.
    is_event = len(set(values)) == 1 and marker.rate < MIN_STEADY_RATE
    has_words = texts and any(texts[int(value)] for value in values)
    for n, (time, value) in enumerate(zip(marker.arrivals, values, strict=True)):
        if n and not is_event and value == values[n - 1]:
            continue
        word = texts[int(value)] if texts else ""
        if BEGINS.search(name) or ENDS.search(name):
            if value or not is_flag:
                yield Mark(time, not ENDS.search(name), bool(FAILS.search(f"{name} {word}")))
        elif has_words and not BEGINS.match(word):
            yield Mark(time, bool(word) and not ENDS.search(word), bool(FAILS.search(word)))
        else:
            yield Mark(time, value > 0 if is_flag else value >= 0, False)


def marked_spans(marks: Sequence[Mark]) -> dict[Span, bool]:
    """Each episode, with whether it was called a failure. `marks` are in order."""
    if not (starts := [n for n, mark in enumerate(marks) if mark.opens]):
        ends = [-np.inf, *(mark.time for mark in marks)]
        return dict(zip(pairwise(ends), (mark.fails for mark in marks), strict=True)) or {(-np.inf, np.inf): False}
    # The verdict may follow the end, so all that is said until the next start counts.
    times = [*(mark.time for mark in marks), np.inf]
    return {
        (times[n], times[n + 1]): any(mark.fails for mark in marks[n:following])
        for n, following in pairwise([*starts, len(marks)])
    }
