"""The numbers of one key in one bag, over time. They wait in a temporary file until the steps are known."""

import os
from array import array
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from diffpolicy.data.clocks import AVERAGED_STEPS, clock_rate

BLOCK_VALUES = 1 << 15
MAX_TIMED = 10_000  # messages
MAX_SYNCHRONISED_SKEW = 0.05  # seconds
MAX_BURST_SECONDS, BURST_SHARE = 0.25, 0.2  # of a topic's messages, which arrive right behind another


class Stream:
    """The messages that name one set of columns. A row is an arrival, a stamp or NaN, and the values."""

    def __init__(self, names: Sequence[str], spool: IO[bytes]) -> None:
        self.names, self.is_shuffled = list(names), False
        self._spool, self._rows = spool, array("d")
        self._blocks: list[tuple[int, int]] = []

    def append(self, arrival: float, stamp: float, names: Sequence[str], values: Sequence[float]) -> None:
        if list(names) != self.names:
            by_name, self.is_shuffled = dict(zip(names, values, strict=True)), True
            values = [by_name[name] for name in self.names]
        self._rows.extend((arrival, stamp, *values))
        if len(self._rows) > BLOCK_VALUES:
            self.flush()

    def flush(self) -> None:
        self._blocks.append((self._spool.seek(0, os.SEEK_END), self._spool.write(self._rows)))
        self._rows = array("d")

    def times(self) -> np.ndarray:
        """(rows, 2)."""
        return np.concatenate([block[:, :2].copy() for block in self._read()])

    def values(self, rows: np.ndarray) -> np.ndarray:
        values, first = np.empty((len(rows), len(self.names))), 0
        for block in self._read():
            here = (first <= rows) & (rows < first + len(block))
            values[here], first = block[rows[here] - first, 2:], first + len(block)
        return values

    def _read(self) -> Iterator[np.ndarray]:
        for offset, size in self._blocks:
            self._spool.seek(offset)
            yield np.frombuffer(self._spool.read(size)).reshape(-1, 2 + len(self.names))


class Signal:
    """All of a key's streams, as when an arm and its gripper each publish their own joints. Times are in seconds."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams
        times = [_without_bursts(stream.times()) for stream in streams]
        self.names = {name for stream in streams for name in stream.names}
        firsts = [(stream.names, each[:, 0].min()) for stream, each in zip(streams, times, strict=True)]
        self.start = max(min(time for names, time in firsts if name in names) for name in self.names)
        """When every column has a value."""
        main = int(np.argmax([len(stream.names) * len(each) for stream, each in zip(streams, times, strict=True)]))
        self._firsts, merged = np.cumsum([0, *map(len, times)]), np.concatenate(times)
        del times  # a fast topic has millions of messages
        self._order = np.argsort(merged[:, 0], kind="stable").astype(np.int32)
        self.arrivals, self.stamps = merged[self._order, 0], merged[self._order, 1]
        del merged
        wanted = set(streams[main].names)
        alike = [n for n, stream in enumerate(streams) if 2 * len(wanted.intersection(stream.names)) > len(wanted)]
        self.beats = self.arrivals
        """The arrivals of the part that carries most, such as the arm."""
        if len(alike) < len(streams):
            self.beats = np.sort(np.concatenate([self.arrivals[self._sent_by(n)] for n in alike]))
        self.rate = _rate(self.beats)
        delays = (self.arrivals - self.stamps)[np.isfinite(self.stamps)]
        self.skew = float(np.median(delays, overwrite_input=True)) if len(delays) else 0.0
        """How long after their stamps the messages arrive."""

    @property
    def trusted_stamps(self) -> np.ndarray:
        """NaN, unless they are on the recorder's clock."""
        is_near = np.abs(self.arrivals - self.stamps) < 2 * MAX_SYNCHRONISED_SKEW  # a clock may be set in mid-bag
        return np.where(is_near & (abs(self.skew) < MAX_SYNCHRONISED_SKEW), self.stamps, np.nan)

    def latest(self, arrived_by: np.ndarray, stamped_by: np.ndarray | float = np.inf) -> np.ndarray:
        """For each moment, the number of the newest message, or -1."""
        stamps = np.maximum.accumulate(np.nan_to_num(self.trusted_stamps, nan=-np.inf))
        counts = np.searchsorted(self.arrivals, arrived_by, "right"), np.searchsorted(stamps, stamped_by, "right")
        return np.minimum(*counts) - 1

    def is_known(self, messages: np.ndarray) -> np.ndarray:
        return (messages >= 0) & (self.arrivals[messages] >= self.start)

    def values(self, messages: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """(len(messages), len(names)): each column as it stood once that message had arrived."""
        values, newest = np.full((len(messages), len(names)), np.nan), np.full((len(messages), len(names)), -1)
        for number, stream in enumerate(self._streams):
            own = self._sent_by(number)
            before = np.searchsorted(own, messages, "right") - 1
            found, rows = np.where(before < 0, -1, own[before]), self._order[own[before]] - self._firsts[number]
            for name, column in zip(stream.names, stream.values(rows).T, strict=True):
                if name in names:
                    is_newer = found > newest[:, (n := names.index(name))]
                    values[is_newer, n], newest[is_newer, n] = column[is_newer], found[is_newer]
        return values

    def _sent_by(self, stream: int) -> np.ndarray:
        return np.flatnonzero((self._firsts[stream] <= self._order) & (self._order < self._firsts[stream + 1]))


def _rate(times: np.ndarray) -> float:
    """Where most intervals are alike, the others are drops. Where they are not, each late message makes one early."""
    intervals = np.diff(times[:MAX_TIMED])
    if not len(intervals) or not (usual := np.median(intervals)):
        return clock_rate(times, len(times)) or 0.0
    if np.mean(np.abs(intervals - usual) < usual / 4) > 0.75:
        return float(1 / intervals[np.abs(intervals - usual) < usual / 2].mean())
    return clock_rate(times, max(AVERAGED_STEPS, int(0.5 / intervals.mean().clip(1e-3)))) or 0.0


def _without_bursts(times: np.ndarray) -> np.ndarray:
    """TCP often holds small messages back and delivers several at once. Then each gets their usual delay."""
    arrivals, stamps = times.T
    if len(times) > 1 and (np.diff(stamps) > 0).all() and np.ptp(arrivals - stamps) < MAX_BURST_SECONDS:
        is_bursty = np.mean(np.diff(arrivals) < 0.1 * np.diff(stamps)) > BURST_SHARE
        return np.column_stack([stamps + np.median(arrivals - stamps), stamps]) if is_bursty else times
    return times
