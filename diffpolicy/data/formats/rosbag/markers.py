"""The episodes that marker topics give."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from diffpolicy.data.formats.rosbag.roles import BEGINS, ENDS, MIN_STEADY_RATE
from diffpolicy.data.formats.rosbag.signals import Signal
from diffpolicy.data.formats.rosbag.timeline import Span

FAILS = re.compile(r"fail|abort|discard|cancel|unsucce", re.IGNORECASE)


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
