"""What the actions are, and how each episode moves beside the others: its waits, roughness and likeness."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from diffpolicy.data.fingerprints import find_copies, row_hashes, true_copies
from diffpolicy.data.profile import Profile, profile_actions, read_trajectory
from diffpolicy.data.source import joined_width
from diffpolicy.data.waits import find_waits
from diffpolicy.inspection import sampling
from diffpolicy.inspection.scan import Scan
from diffpolicy.robot.detection import Trajectory
from diffpolicy.utils.console import progress

OUTLINE_POINTS = 16
NEIGHBOURS, MAX_COMPARED = 3, 500
NEGLIGIBLE = 1e-6  # in ranges of a column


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


def measure_motion(scan: Scan, obs_keys: Sequence[str]) -> Motion:
    source, state_keys = scan.source, [key for key in obs_keys if key in scan.vectors]
    if not scan.action_keys or not (episodes := _measurable(scan, scan.action_keys + state_keys)):
        return Motion()
    with progress("Comparing episodes", len(episodes)) as advance:
        profile = profile_actions(source, state_keys, scan.action_keys, episodes)
        ranges = np.ptp(np.concatenate([_path(each, profile) for each in profile.trajectories]), axis=0)
        scales = np.where(ranges > NEGLIGIBLE, ranges, np.inf)
        continuous = profile.robot.of_kind("position", "increment", "velocity", "unknown")
        active, roughness, outlines, hashes = {}, {}, {}, {}
        for episode in episodes:
            trajectory = read_trajectory(source, profile.keys(), scan.action_keys, episode)
            hashes[episode] = row_hashes(np.hstack(trajectory))
            active[episode] = find_waits(profile, [trajectory])[0].is_kept
            path = _path(profile.unwrapped(trajectory), profile) / scales
            steps = np.abs(np.diff(path[:, continuous], 2, axis=0))[active[episode][1:-1]]
            path = path[active[episode]]
            outlines[episode] = path[np.linspace(0, len(path) - 1, OUTLINE_POINTS).round().astype(int)].ravel()
            if steps.size:
                roughness[episode] = float(steps.mean())
            advance()
    copies = true_copies(source, find_copies(hashes), [*scan.action_keys, *obs_keys])
    return Motion(profile, active, _over_median(roughness), _over_median(_distances(outlines)), copies)


def _measurable(scan: Scan, keys: Sequence[str]) -> list[int]:
    """The episodes that were scanned whole, are readable and finite, and fit in memory."""
    frames: Counter[int] = Counter()
    for span in scan.spans:
        frames[span.episode] += span.stop - span.start
    unusable = set().union(*(scan.unusable(key) for key in keys), *(scan.source.gaps.get(key, ()) for key in keys))
    longest = sampling.MAX_NUMBERS // max(1, joined_width(scan.source, keys))
    return [
        e for e, count in frames.items() if e not in unusable and count == scan.source.episode_lengths[e] <= longest
    ]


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
