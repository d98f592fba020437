"""The table of episodes: each one's faults, and its waits, roughness and likeness beside the others'."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from diffpolicy.data.fingerprints import find_copies, row_hashes, true_copies
from diffpolicy.data.problems import Fault
from diffpolicy.data.profile import Profile, profile_actions, read_trajectory
from diffpolicy.data.source import episode_numbers, joined_width
from diffpolicy.data.waits import find_waits
from diffpolicy.inspection import sampling
from diffpolicy.inspection.scan import Scan
from diffpolicy.robot.detection import Trajectory
from diffpolicy.utils.console import progress
from diffpolicy.utils.text import counted

OUTLINE_POINTS = 16
NEIGHBOURS, MAX_COMPARED = 3, 500
NEGLIGIBLE = 1e-6  # in ranges of a column
MAX_ROWS, MAX_NOTABLE = 30, 15
NOTABLE_RATIO, NOTABLE_IDLE = 2.0, 0.5
LEGEND = "Roughness and unusual are multiples of the median episode's."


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

    def describe_faults(self) -> str:
        return "excluded: " * self.excluded + ", ".join(self.faults)


@dataclass(frozen=True)
class Motion:
    """Each dict goes by episode, and lacks those that were not measured."""

    profile: Profile | None = None
    active: dict[int, np.ndarray] = field(default_factory=dict)
    """For each frame, whether `data.trim_idle` keeps it, going by the vectors alone."""
    roughness: dict[int, float] = field(default_factory=dict)
    """The mean absolute second difference of the actions, over the median episode's."""
    unusual: dict[int, float] = field(default_factory=dict)
    """The distance to the most similar episodes, over the median episode's."""
    copies: dict[int, int] = field(default_factory=dict)
    """The episode that it repeats."""


def episode_rows(scan: Scan, motion: Motion, excluded: Collection[int]) -> list[EpisodeRow]:
    source, faults, rows = scan.source, defaultdict(list), []
    for episode, fault in dict.fromkeys(_faults(scan, motion)):
        faults[episode].append(fault)
    active = {episode: frames.copy() for episode, frames in motion.active.items()}
    for episode, start, stop in scan.idle:
        if episode in active:
            active[episode][start:stop] = False
    idle = {episode: 1 - float(frames.mean()) for episode, frames in active.items()}
    for e, (number, length) in enumerate(zip(episode_numbers(source), source.episode_lengths, strict=True)):
        share, rough, unusual = (round(m[e], 2) if e in m else None for m in (idle, motion.roughness, motion.unusual))
        rows.append(EpisodeRow(number, source.label(e), int(length), share, rough, unusual, faults[e], e in excluded))
    return rows


def notable(rows: Sequence[EpisodeRow]) -> list[int]:
    """Their positions: the excluded, then the extreme, then those with a fault."""
    ranks = [(row.excluded, max(row.extents) >= 1, len(row.faults), max(row.extents)) for row in rows]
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


def measure_motion(scan: Scan, obs_keys: Sequence[str]) -> Motion:
    """Of the episodes that were scanned whole, are readable and finite, and fit in memory."""
    source, state_keys = scan.source, [key for key in obs_keys if key in scan.vectors]
    keys, lengths, scanned = scan.action_keys + state_keys, source.episode_lengths, Counter[int]()
    for episode, start, stop in scan.spans:
        scanned[episode] += stop - start
    max_frames, lost = sampling.MAX_NUMBERS // max(1, joined_width(source, keys)), scan.lost(keys)
    episodes = [e for e, frames in scanned.items() if e not in lost and frames == lengths[e] <= max_frames]
    if not (scan.action_keys and episodes):
        return Motion()
    with progress("Comparing episodes", len(episodes)) as advance:
        profile = profile_actions(source, state_keys, scan.action_keys, episodes)
        ranges = np.ptp(np.concatenate([_path(each, profile) for each in profile.trajectories]), axis=0)
        scales = np.where(ranges > NEGLIGIBLE, ranges, np.inf)
        continuous = profile.robot.of_kind("position", "increment", "velocity", "unknown")
        active, roughness, outlines, hashes = {}, {}, {}, {}
        # Each call of `find_waits` goes through the whole profile, so it gets as many episodes as fit in memory.
        at_once = max_frames // max(lengths[episode] for episode in episodes)
        for group in (episodes[first : first + at_once] for first in range(0, len(episodes), at_once)):
            trajectories = [read_trajectory(source, profile.keys(), scan.action_keys, episode) for episode in group]
            for episode, trajectory, waits in zip(group, trajectories, find_waits(profile, trajectories), strict=True):
                hashes[episode], active[episode] = row_hashes(np.hstack(trajectory)), waits.is_kept
                path = _path(profile.unwrapped(trajectory), profile) / scales
                steps = np.abs(np.diff(path[:, continuous], 2, axis=0))[waits.is_kept[1:-1]]
                path = path[waits.is_kept]
                outlines[episode] = path[np.linspace(0, len(path) - 1, OUTLINE_POINTS).round().astype(int)].ravel()
                if steps.size:
                    roughness[episode] = float(steps.mean())
                advance()
    copies = true_copies(source, find_copies(hashes), [*scan.action_keys, *obs_keys])
    return Motion(profile, active, _over_median(roughness), _over_median(_distances(outlines)), copies)


def _path(trajectory: Trajectory, profile: Profile) -> np.ndarray:
    """The actions, then the state columns that increments drive. A rotation's sign means nothing."""
    actions, rotations = trajectory.actions.copy(), profile.robot.of_kind("rotation")
    actions[:, rotations] = np.abs(actions[:, rotations])
    return np.hstack([actions, trajectory.states[:, list(profile.driven("increment").values())]])


def _distances(outlines: Mapping[int, np.ndarray]) -> dict[int, float]:
    """To the nearest few and not to the mean, since a dataset may hold several tasks, or several ways to do one."""
    compared = sampling.evenly_spaced(list(outlines), MAX_COMPARED)
    if not (count := min(NEIGHBOURS, (len(compared) - 1) // 2)):
        return {}
    others = np.stack([outlines[episode] for episode in compared])
    norms, numbers, distances = (others**2).sum(axis=1), np.array(compared), {}
    for episode, outline in outlines.items():
        squares = (norms - 2 * others @ outline + outline @ outline)[numbers != episode]
        distances[episode] = float(np.sqrt(np.sort(squares)[:count].clip(0) / len(outline)).mean())
    return distances


def _over_median(values: Mapping[int, float]) -> dict[int, float]:
    median = float(np.median(list(values.values()) or 0))
    return {episode: value / median for episode, value in values.items()} if median > NEGLIGIBLE else {}
