"""What to record next: the starts and phases that the demonstrations cover least, or in which trials fail.

Axes: N episodes, the demonstrations and then the trials.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from diffpolicy.data.noise import noise_columns
from diffpolicy.data.profile import column_names, read_trajectory
from diffpolicy.evaluation.video import pictures
from diffpolicy.inspection.recordings import Recordings
from diffpolicy.inspection.trials import INTERVENTION
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require

THUMBNAIL, BLUR = (64, 48), 5  # in pixels. A wide blur tells how far an object has moved, and not just that it has
CAMERA_WEIGHT = 4  # all cameras together count as much as this many state columns
MIN_SPREAD = 0.3  # of a column's deviation over whole episodes
PATH_POINTS, PHASES = 60, 5
SLOWEST_DEMONSTRATION = 2  # times a trial's pace, at most, so that its start is not mistaken for the way back home


class Moment(NamedTuple):
    recordings: Recordings
    episode: int
    step: int = 0


class Start(NamedTuple):
    row: int
    demonstrations: int
    """How many to record from about here."""
    failed: bool


class Phase(NamedTuple):
    """A fifth of the way through the task."""

    number: int
    gap: float
    """The mean distance from a demonstration to the nearest other one, in standard deviations."""
    failures: int
    example: Moment


class Advice(NamedTuple):
    starts: list[Start]
    phases: list[Phase]
    """The one that most needs demonstrations comes first."""
    values: dict[str, np.ndarray]
    """Each state column's first values (N,), with those that vary most from start to start first."""
    episodes: list[Moment]
    failed: np.ndarray
    """(trials,) bool."""


def advise(demos: Sequence[Moment], trials: Mapping[int, bool], recorded: Recordings | None, count: int) -> Advice:
    """`trials` says of each episode of `recorded` whether it failed."""
    episodes = [*demos, *(Moment(recorded, episode) for episode in trials if recorded)]
    first, known, failed = demos[0].recordings, len(demos), np.array(list(trials.values()), bool)
    keys = [key for key in dict.fromkeys([*first.obs_keys, *first.cameras]) if _all_have(key, episodes)]
    paths, (values, distances) = _paths(episodes, known, keys), _compare_starts(keys, episodes)
    require(np.any(distances), "All these episodes start alike, as far as was recorded. Add a camera on the scene.")
    # Similarity has a long tail, so that it still ranks starts that are far from all others.
    similarity = 1 / (1 + 8 * distances / distances.mean()) ** 2
    # Each start's chance of failing, from the trials near it and a weak prior.
    near = similarity[:, known:]
    risk = (near @ failed + 0.1 * (failed.sum() + 1) / (len(failed) + 2)) / (near.sum(1) + 0.1)
    is_failure = np.append(np.zeros(known, bool), failed)
    risk[known:][~failed] = 0
    coverage, counts = similarity[:, :known].sum(1), dict[int, int]()
    for _ in range(count):
        chosen = int((risk / (coverage + 1)).argmax())
        coverage, counts[chosen] = coverage + similarity[chosen], counts.get(chosen, 0) + 1
    starts = [Start(n, times, bool(is_failure[n])) for n, times in counts.items()]
    failures = [(episodes[n], paths[n]) for n in np.flatnonzero(is_failure)]
    return Advice(starts, _phases(demos, paths[:known], failures), values, episodes, failed)


def _all_have(key: str, episodes: Sequence[Moment]) -> bool:
    sources = [(each.recordings.source, each.episode) for each in episodes]
    if any(key not in source.keys or episode in source.gaps.get(key, ()) for source, episode in sources):
        return False
    return key in episodes[0].recordings.cameras or len({source.keys[key].shape for source, _ in sources}) == 1


def _compare_starts(keys: Sequence[str], episodes: Sequence[Moment]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The state columns that vary (N,), and the squared distances between the starts (N,N)."""
    first, distances = episodes[0].recordings, np.zeros((len(episodes), len(episodes)))
    spreads, columns = dict(zip(first.profile.state_names, first.profile.state_spreads, strict=True)), []
    noise = noise_columns(first.source, first.profile.keys(), first.action_keys, first.profile.episodes)
    spreads |= {column_names(first.source, [key])[column]: 0 for key, column in noise}
    for key in (key for key in keys if first.source.keys[key].kind in ("vector", "text")):
        starts = np.array([each.recordings.source.read(key, each.episode, 0, 1).ravel() for each in episodes])
        if first.source.keys[key].kind == "text":
            distances += CAMERA_WEIGHT * (starts != starts.T)
            continue
        for name, values in zip(column_names(first.source, [key]), np.nan_to_num(starts.T.astype(float)), strict=True):
            # So a few degrees in the first pose of an arm that moves far count for little.
            if spreads.get(name) and (deviation := values.std()) > 0:
                scale = max(deviation, MIN_SPREAD * spreads[name])
                distances += ((values[:, None] - values) / scale) ** 2 / 2
                columns.append((deviation / scale, name, values))
    if cameras := [_compare_pictures(key, episodes) for key in keys if key in first.cameras]:
        distances += CAMERA_WEIGHT * np.average([d for d, _ in cameras], 0, [weight for _, weight in cameras])
    return {name: values for _, name, values in sorted(columns, key=lambda column: -column[0])}, distances


def _compare_pictures(key: str, episodes: Sequence[Moment]) -> tuple[np.ndarray, float]:
    """Squared distances (N,N) between the foregrounds of the first frames, and how still the camera's background is.

    A pixel is foreground if it is much further from its median than is usual there, as it is along the arm's edges.
    """
    frames = []
    with progress(f"Reading {key}", len(episodes)) as advance:
        for recordings, episode, _ in episodes:
            (frame,) = pictures(recordings.source, key, episode, 0, 1)
            frames.append(np.asarray(frame.resize(THUMBNAIL, Image.Resampling.BOX), float))
            advance()
    pixels = np.array([frame / (frame.mean((0, 1)) + 1) for frame in frames])  # the light may differ from day to day
    change = pixels - np.median(pixels, axis=0)
    size = np.linalg.norm(change, axis=-1)
    usual = np.asarray(Image.fromarray(np.float32(np.median(size, axis=0))).filter(ImageFilter.MaxFilter(5)))
    foreground = change * ((size - 3 * usual - 0.1).clip(0, 0.3) / (size + 1e-9))[..., None]
    across, down = (np.exp(-((np.arange(0, n, 2)[:, None] - np.arange(n)) ** 2) / (2 * BLUR**2)) for n in THUMBNAIL)
    distances = _squared_distances((down @ foreground.transpose(0, 3, 1, 2) @ across.T).reshape(len(frames), -1))
    return distances / (distances.mean() or 1), 1 / (float(np.median(usual)) + 0.02)


def _squared_distances(values: np.ndarray, others: np.ndarray | None = None) -> np.ndarray:
    values, others = values - values[0], (values if others is None else others) - values[0]
    return ((values**2).sum(1)[:, None] + (others**2).sum(1) - 2 * values @ others.T).clip(min=0)


def _paths(episodes: Sequence[Moment], known: int, keys: Sequence[str]) -> list[np.ndarray]:
    """The robot's own state (frames, columns), or without one its actions, over the demonstrations' deviations."""
    profile, paths = episodes[0].recordings.profile, []
    driven = list(profile.driven().values()) if set(profile.keys()) <= set(keys) else []
    for recordings, episode, _ in episodes:
        states, actions = read_trajectory(
            recordings.source, profile.keys() * bool(driven), recordings.action_keys, episode
        )
        paths.append(np.nan_to_num(states[:, driven] if driven else actions))
    require(len({path.shape[1] for path in paths}) == 1, "The trials have other actions than the demonstrations.")
    spread = np.concatenate(paths[:known]).std(0)
    return [path / np.where(spread > 1e-6 * spread.max(), spread * len(spread) ** 0.5, np.inf) for path in paths]


def _points(path: np.ndarray) -> np.ndarray:
    """Steps at even distances along a path, so that waits do not count."""
    way = np.append(0, np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum())
    return np.searchsorted(way, (np.arange(PATH_POINTS) + 0.5) / PATH_POINTS * way[-1])


def _phases(demos: Sequence[Moment], paths: list[np.ndarray], failures: list[tuple[Moment, np.ndarray]]) -> list[Phase]:
    """A trial goes wrong where a person takes over, where it leaves the demonstrations' paths, or where it stops."""
    steps = np.array([_points(path) for path in paths])
    sampled = [path[own] for path, own in zip(paths, steps, strict=True)]
    points = np.concatenate(sampled)
    owners = np.arange(len(demos)).repeat(PATH_POINTS)
    gaps = np.array([_squared_distances(own, points[owners != n]).min(1) ** 0.5 for n, own in enumerate(sampled)])
    wrong: list[list[Moment]] = [[] for _ in range(PHASES)]
    for (recordings, episode, _), path in failures:
        own = np.unique(_points(path))
        distances = _squared_distances(path[own], points) ** 0.5
        distances[steps.ravel() > SLOWEST_DEMONSTRATION * own[:, None] + steps[:, 0].max()] = np.inf
        is_off = distances.min(1) > np.quantile(gaps.max(1), 0.9)
        step = own[is_off.argmax()] if is_off.any() else own[-1]
        if (taken_over := recordings.flag(INTERVENTION, episode)) is not None and taken_over.any():
            step = taken_over.argmax()
        point = distances[max(0, np.searchsorted(own, step) - 1)].argmin() % PATH_POINTS
        wrong[point * PHASES // PATH_POINTS].append(Moment(recordings, episode, int(step)))
    phases = []
    for number, (own_gaps, own_steps) in enumerate(zip(np.hsplit(gaps, PHASES), np.hsplit(steps, PHASES), strict=True)):
        demo, point = np.unravel_index(own_gaps.argmax(), own_gaps.shape)
        example = (wrong[number] or [demos[int(demo)]._replace(step=int(own_steps[demo, point]))])[0]
        phases.append(Phase(number, float(own_gaps.mean()), len(wrong[number]), example))
    return sorted(phases, key=lambda phase: (-phase.failures, -phase.gap))
