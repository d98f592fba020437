"""`advise`: the starts and phases that the demonstrations cover least, or in which trials fail, and pictures of them.

Axes: N episodes, the demonstrations and then the trials.
"""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageFilter

from diffpolicy.data.noise import noise_columns
from diffpolicy.data.profile import column_names, read_trajectory
from diffpolicy.data.split import positions_of
from diffpolicy.evaluation.video import pictures, side_by_side
from diffpolicy.inspection.recordings import Recordings, holds_policy, open_alone, open_for_policy
from diffpolicy.inspection.sampling import evenly_spaced
from diffpolicy.inspection.trials import INTERVENTION
from diffpolicy.policy.io.storage import find_policy
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import staged
from diffpolicy.utils.text import counted, number, printable

MIN_EPISODES, MAX_EPISODES, MAX_COUNT = 3, 300, 100
SHOWN_VALUES, PANELS_IN_A_ROW = 4, 3
THUMBNAIL, BLUR = (64, 48), 5  # in pixels. A wide blur tells how far an object has moved, and not just that it has
CAMERA_WEIGHT = 4  # all cameras together count as much as this many state columns
MIN_SPREAD = 0.3  # of a column's deviation over whole episodes
PATH_POINTS, PHASES = 60, 5
SLOWEST_DEMONSTRATION = 2  # times a trial's pace, at most, so that its start is not mistaken for the way back home


class Moment(NamedTuple):
    recordings: Recordings
    episode: int
    step: int = 0

    def as_json(self) -> dict[str, Any]:
        data = self.recordings
        return {"data": str(data.source.path), "episode": data.numbers[self.episode], "step": self.step}


def advise(
    path: str | Path, trials: str | Path | None, successes: Sequence[int] | None, count: int, output: Path | None
) -> dict[str, Any]:
    require(0 < count <= MAX_COUNT, f"--count must be 1 to {MAX_COUNT}. Record those, and ask again.")
    require(trials or successes is None, "--successes names episodes of the trials. Add --trials DIR.")
    require(not output or output.suffix == ".png", f"{output} must end in .png.")
    folder = find_policy(path) if holds_policy(path) else None
    demos = open_for_policy(folder) if folder else open_alone(path)
    recorded = (open_for_policy(folder, trials) if folder else open_alone(trials)) if trials else None
    known = demos.trained_on(folder, MAX_EPISODES) if folder else evenly_spaced(demos.episodes, MAX_EPISODES)
    require(len(known) >= MIN_EPISODES, f"{path} has too few episodes to compare. Record {MIN_EPISODES} or more.")
    outcomes = _failed(recorded, successes) if recorded else {}
    episodes = [*(Moment(demos, e) for e in known), *(Moment(recorded, e) for e in outcomes if recorded)]
    failed = np.array([False] * len(known) + [*outcomes.values()])
    keys = [key for key in dict.fromkeys([*demos.obs_keys, *demos.cameras]) if _all_have(key, episodes)]
    paths, (values, distances) = _paths(episodes, len(known), keys), _compare_starts(keys, episodes)
    require(np.any(distances), "All these episodes start alike, as far as was recorded. Add a camera on the scene.")
    chosen, starts = _choose_starts(distances, failed[len(known) :], count), []
    for n, times in chosen.items():
        state = {name: float(column[n]) for name, column in values.items()}
        starts.append(episodes[n].as_json() | {"demonstrations": times, "failed": bool(failed[n]), "state": state})
    failures = [(episodes[n], paths[n]) for n in np.flatnonzero(failed)]
    phases, examples = zip(*_phases(episodes[: len(known)], paths[: len(known)], failures), strict=True)
    result = {"trials": len(outcomes), "failures": len(failures), "starts": starts, "phases": list(phases)}
    if output:
        if demos.cameras or not values:
            figure = _draw_scenes([*(episodes[n] for n in chosen), examples[0]], captions(result))
        else:
            figure = _draw_map(values, failed[len(known) :], list(chosen), captions(result))
        with staged(output) as draft:
            figure.savefig(draft, dpi=130)
    return result


def _choose_starts(distances: np.ndarray, failed: np.ndarray, count: int) -> Counter[int]:
    """How many to record from about each start, given squared distances (N,N) and whether each trial failed."""
    known = len(distances) - len(failed)
    # Similarity has a long tail, so that it still ranks starts that are far from all others.
    similarity = 1 / (1 + 8 * distances / distances.mean()) ** 2
    # Each start's chance of failing, from the trials near it and a weak prior.
    near = similarity[:, known:]
    risk = (near @ failed + 0.1 * (failed.sum() + 1) / (len(failed) + 2)) / (near.sum(1) + 0.1)
    risk[known:][~failed] = 0
    coverage, counts = similarity[:, :known].sum(1), Counter[int]()
    for _ in range(count):
        chosen = int((risk / (coverage + 1)).argmax())
        coverage += similarity[chosen]
        counts[chosen] += 1
    return counts


def captions(result: dict[str, Any]) -> list[str]:
    """One for each start, and then one for the phase that most needs demonstrations."""
    lines = []
    for rank, start in enumerate(result["starts"], 1):
        like = f"{'failed trial' if start['failed'] else 'episode'} {start['episode']}"
        values = [f"{printable(name)} {number(value)}" for name, value in start["state"].items()][:SHOWN_VALUES]
        pairs = [", ".join(values[n : n + 2]) for n in range(0, len(values), 2)]
        lines.append("\n".join([f"{rank}. Record {start['demonstrations']} from the start of {like}", *pairs]))
    phase = result["phases"][0]
    span, where = f"{phase['from']:.0%} to {phase['to']:.0%} of the way", f"{phase['episode']}, step {phase['step']}"
    if phase["failures"]:
        share = f"{phase['failures']} of {counted(result['failures'], 'failure')}"
        return [*lines, f"{share}: {span}\nShow how to recover from trial {where}"]
    return [*lines, f"Least covered: {span}\nas in episode {where}"]


def _failed(trials: Recordings, successes: Sequence[int] | None) -> dict[int, bool]:
    """Of the trials that say. One in which a person took over has failed."""
    named, failed = positions_of(trials.numbers, successes or (), "--successes"), {}
    for episode in evenly_spaced(trials.episodes, MAX_EPISODES):
        succeeded = trials.succeeded(episode) if successes is None else episode in named
        was_helped = bool(np.any(trials.flag(INTERVENTION, episode)))
        if was_helped or succeeded is not None:
            failed[episode] = was_helped or not succeeded
    require(failed, f"{trials.source.path} does not say which trials succeeded. Name them with --successes.")
    return failed


def _draw_scenes(moments: Sequence[Moment], titles: Sequence[str]) -> Figure:
    rows = math.ceil(len(moments) / PANELS_IN_A_ROW)
    figure = Figure(figsize=(4.2 * PANELS_IN_A_ROW, 2.4 * rows), layout="constrained")
    for rank, ((data, episode, step), title) in enumerate(zip(moments, titles, strict=True), 1):
        panel = figure.add_subplot(rows, PANELS_IN_A_ROW, rank)
        panel.set_title(title if rank == len(titles) else title.partition("\n")[0], fontsize=10, parse_math=False)
        panel.set_axis_off()
        if keys := data.cameras_in(episode):
            panel.imshow(side_by_side([next(pictures(data.source, key, episode, step, step + 1)) for key in keys]))
    return figure


def _draw_map(values: dict[str, np.ndarray], failed: np.ndarray, chosen: list[int], titles: Sequence[str]) -> Figure:
    """The starts, by the two columns that vary most."""
    figure = Figure(figsize=(11, max(5, 0.55 * len(titles))), layout="constrained")
    chart, legend = figure.subplots(1, 2)
    (across, x), (up, y) = (2 * list(values.items()))[:2]
    known = len(x) - len(failed)
    chart.scatter(x[:known], y[:known], s=12, color="grey", label="demonstration")
    for has_failed, marker, colour, label in (True, "x", "red", "failed"), (False, "+", "green", "succeeded"):
        if (rows := known + np.flatnonzero(failed == has_failed)).size:
            chart.scatter(x[rows], y[rows], marker=marker, color=colour, label=label)
    for rank, n in enumerate(chosen, 1):
        chart.scatter(x[n], y[n], s=160, facecolor="none", edgecolor="tab:blue")
        chart.annotate(str(rank), (x[n], y[n]), (8, 4), textcoords="offset points", color="tab:blue")
    chart.set_xlabel(printable(across), parse_math=False)
    chart.set_ylabel(printable(up), parse_math=False)
    chart.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    legend.text(0, 1, "\n".join(title.replace("\n", "\n    ") for title in titles), va="top", parse_math=False)
    legend.set_axis_off()
    return figure


def _all_have(key: str, episodes: Sequence[Moment]) -> bool:
    sources = [(each.recordings.source, each.episode) for each in episodes]
    if any(key not in source.keys or episode in source.gaps.get(key, ()) for source, episode in sources):
        return False
    return key in episodes[0].recordings.cameras or len({source.keys[key].shape for source, _ in sources}) == 1


def _compare_starts(keys: Sequence[str], episodes: Sequence[Moment]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The state columns (N,), those that vary most first, and the squared distances between the starts (N,N)."""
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
    for data, episode, _ in episodes:
        states, actions = read_trajectory(data.source, profile.keys() if driven else [], data.action_keys, episode)
        paths.append(np.nan_to_num(states[:, driven] if driven else actions))
    require(len({path.shape[1] for path in paths}) == 1, "The trials have other actions than the demonstrations.")
    spread = np.concatenate(paths[:known]).std(0)
    return [path / np.where(spread > 1e-6 * spread.max(), spread * len(spread) ** 0.5, np.inf) for path in paths]


def _points(path: np.ndarray) -> np.ndarray:
    """Steps at even distances along a path, so that waits do not count."""
    way = np.append(0, np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum())
    return np.searchsorted(way, (np.arange(PATH_POINTS) + 0.5) / PATH_POINTS * way[-1])


def _phases(
    demos: Sequence[Moment], paths: list[np.ndarray], failures: list[tuple[Moment, np.ndarray]]
) -> list[tuple[dict[str, Any], Moment]]:
    """Each fifth of the task with an example, the one that most needs demonstrations first.

    Its `gap` is the mean distance from a demonstration to the nearest other one, in standard deviations.
    A trial goes wrong where a person takes over, where it leaves the demonstrations' paths, or where it stops.
    """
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
    for n, (own_gaps, own_steps) in enumerate(zip(np.hsplit(gaps, PHASES), np.hsplit(steps, PHASES), strict=True)):
        demo, point = np.unravel_index(own_gaps.argmax(), own_gaps.shape)
        example = (wrong[n] or [demos[int(demo)]._replace(step=int(own_steps[demo, point]))])[0]
        phase = {"from": n / PHASES, "to": (n + 1) / PHASES, "failures": len(wrong[n]), "gap": float(own_gaps.mean())}
        phases.append((phase | example.as_json(), example))
    return sorted(phases, key=lambda each: (-each[0]["failures"], -each[0]["gap"]))
