"""The table of episodes: each one's measures and faults."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from diffpolicy.data.problems import Fault
from diffpolicy.data.source import episode_numbers
from diffpolicy.inspection.motion import Motion
from diffpolicy.inspection.scan import Scan
from diffpolicy.utils.text import counted

MAX_ROWS, MAX_NOTABLE = 30, 15
NOTABLE_RATIO, NOTABLE_IDLE = 2.0, 0.5


class EpisodeRow(NamedTuple):
    """A measure is None for an episode that was not sampled, or has too few others to be compared with."""

    episode: int
    """As `data.exclude` numbers it."""
    label: str
    frames: int
    idle: float | None
    roughness: float | None
    unusual: float | None
    faults: list[str]
    excluded: bool

    @property
    def extents(self) -> tuple[float, float, float]:
        """Idle, roughness and unusual, each scaled so that 1 is notable."""
        idle, roughness, unusual = (measure or 0 for measure in (self.idle, self.roughness, self.unusual))
        return idle / NOTABLE_IDLE, roughness / NOTABLE_RATIO, unusual / NOTABLE_RATIO

    @property
    def prominence(self) -> float:
        return max(self.extents)


def episode_rows(scan: Scan, motion: Motion, excluded: Collection[int]) -> list[EpisodeRow]:
    source, faults, pauses = scan.source, defaultdict(list), defaultdict(list)
    for episode, fault in _faults(scan, motion):
        faults[episode].append(fault)
    for span in scan.idle:
        pauses[span.episode].append(span)
    rows = []
    for episode, (number, length) in enumerate(zip(episode_numbers(source), source.episode_lengths, strict=True)):
        idle = None
        if episode in motion.active:
            is_active = motion.active[episode].copy()
            for pause in pauses[episode]:
                is_active[pause.start : pause.stop] = False
            idle = 1 - is_active.sum() / length
        measures = idle, motion.roughness.get(episode), motion.unusual.get(episode)
        idle, roughness, unusual = (None if value is None else round(float(value), 2) for value in measures)
        own_faults = list(dict.fromkeys(faults[episode]))
        label, is_excluded = source.label(episode), episode in excluded
        rows.append(EpisodeRow(number, label, int(length), idle, roughness, unusual, own_faults, is_excluded))
    return rows


def notable(rows: Sequence[EpisodeRow]) -> list[int]:
    """Their positions: the excluded, then the extreme, then those with a fault."""
    ranks = [(row.excluded, row.prominence >= 1, len(row.faults), row.prominence) for row in rows]
    return sorted((n for n, rank in enumerate(ranks) if any(rank[:3])), key=ranks.__getitem__, reverse=True)


def shortlist(rows: Sequence[EpisodeRow]) -> tuple[list[EpisodeRow], str]:
    """The rows to show first, and which they are."""
    if len(rows) <= MAX_ROWS:
        return list(rows), ""
    positions = notable(rows)
    shown = [rows[n] for n in sorted(positions[:MAX_NOTABLE])]
    which = f"; these are the {MAX_NOTABLE} most notable" * (len(positions) > MAX_NOTABLE)
    return shown, f"{len(positions) or 'None'} of the {len(rows):,} episodes had a fault or an extreme measure{which}."


def _faults(scan: Scan, motion: Motion) -> Iterator[tuple[int, str]]:
    """In the keys that training reads."""
    yield from ((copy, f"copy of {scan.source.label(original)}") for copy, original in motion.copies.items())
    for key in scan.used_keys:
        for episode, gap in scan.source.gaps.get(key, {}).items():
            yield episode, f"{key} {'unreadable' if isinstance(gap, Fault) else 'missing'}"
        yield from ((episode, f"{key} unreadable") for episode in scan.reader.failures.get(key, ()))
        if columns := scan.vectors.get(key):
            yield from ((episode, f"{key} not finite") for episode in columns.not_finite)
            yield from ((jump.episode, f"{key} jumps") for jump in columns.jumps)
        for fault in scan.cameras[key].faults if key in scan.cameras else ():
            yield fault.episode, f"{key} {fault.kind} ({counted(fault.frames, 'frame')})"
    for (key, name), episodes in scan.dead_sensors.items():
        yield from ((episode, f"{key} {name}") for episode in episodes if key in scan.used_keys)
    for anomalies in scan.uneven_timestamps.values():
        yield from ((anomaly.episode, "uneven timestamps") for anomaly in anomalies)
    for failure, episodes in scan.failed_recordings.items():
        yield from ((episode, failure) for episode in episodes)
