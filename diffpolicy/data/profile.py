"""What a recording's actions are, and which state column each one drives. Axes: N frames, S state, A action.

Apart from matching names where both sides have them, nothing depends on a column's name, place, origin or unit.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from diffpolicy.data.rotations import Rotation, Wrap, find_rotations, find_wraps, unwrapped
from diffpolicy.data.source import EpisodeSource

DEFAULT_FPS = 10.0  # where the data does not say
MAX_EPISODES, MAX_FRAMES, MAX_STATE_WIDTH = 250, 40_000, 256
MAX_LAG_SECONDS = 1.2
STRIDE_SECONDS = 0.4  # over which changes are compared: long enough to rise above sensor noise
MIN_CORRELATION, SURE_CORRELATION = 0.5, 0.99
NAME_SUFFIX = re.compile(r"[._](pos|position|target|cmd|command|action|state)$")
GRIPPER_NAME = re.compile(r"grip|finger|jaw|claw|thumb|suction", re.IGNORECASE)
VELOCITY_NAME = re.compile(r"(^|[\W_])(vel|velocity|velocities|speed|twist|v[xyz])($|[\W_])|qvel", re.IGNORECASE)
MAX_TRANSIT_SHARE = 0.15  # of a two-level column's frames lie in the middle half of its range; of a ramp's, 0.5
AT_REST = 0.02  # of a column's range, from zero


class Trajectory(NamedTuple):
    states: np.ndarray
    """(N,S): the observed vectors side by side."""
    actions: np.ndarray


@dataclass(frozen=True)
class ActionColumn:
    name: str
    kind: Literal["position", "increment", "switch", "rotation", "constant", "unknown"]
    """An increment may as well be a velocity. A switch, such as a gripper, is nearly always at one of two values."""
    state: int | None = None
    """The state column that it drives."""
    lag: int = 0
    """Frames until the state shows it."""
    gain: float = 1.0
    offset: float = 0.0
    """action = gain * state + offset; for an increment, gain * (the state's change in a frame) + offset."""
    correlation: float = 0.0
    wrap: Wrap | None = None


@dataclass(frozen=True)
class Profile:
    episodes: list[int]
    """An even sample."""
    trajectories: list[Trajectory]
    """Theirs, with angles unwrapped."""
    fps: float
    actions: list[ActionColumn]
    action_rotations: list[Rotation]
    """Those that flip sign. One that never does is as good as three or four positions."""
    state_columns: list[tuple[str, int]]
    """Each one's key, and its index in that key's flattened values."""
    state_names: list[str]
    state_wraps: list[Wrap | None]
    state_rotations: list[Rotation]
    state_spreads: np.ndarray
    """Standard deviations."""

    def of_kind(self, *kinds: str) -> list[int]:
        return [number for number, column in enumerate(self.actions) if column.kind in kinds]

    def may_be_gripper(self, number: int) -> bool:
        """By its name, or because it dwells at two levels, as a velocity that stops and goes does too."""
        paths = [each.actions[:, number] for each in self.trajectories if np.ptp(each.actions[:, number])]
        transits = [np.mean(np.abs((path - path.min()) / np.ptp(path) - 0.5) < 0.25) for path in paths]
        return bool(GRIPPER_NAME.search(self.actions[number].name) or np.median(transits or 1) < MAX_TRANSIT_SHARE)

    def may_be_velocity(self, number: int) -> bool:
        """A velocity that the robot also measures follows its state column as a position target does."""
        paths = [each.actions[:, number] for each in self.trajectories]
        ends = np.median([np.abs(path[[0, -1]]) for path in paths], axis=0)
        is_zero_at_rest = ends.max() <= AT_REST * np.ptp(np.concatenate(paths))
        return bool(VELOCITY_NAME.search(self.actions[number].name) or is_zero_at_rest)

    def joints(self) -> list[int]:
        """The position targets that are neither a gripper nor a velocity, as far as the data can tell."""
        return [n for n in self.of_kind("position") if not (self.may_be_gripper(n) or self.may_be_velocity(n))]

    def driven(self, *kinds: str) -> list[int]:
        """The state columns that actions of these kinds drive."""
        return [column.state for column in self.actions if column.kind in kinds and column.state is not None]

    def undriven(self) -> list[int]:
        """The state columns that vary, less those that go with an action or belong to a rotation."""
        taken = {column.state for column in self.actions} | {n for each in self.state_rotations for n in each.columns}
        return [n for n, spread in enumerate(self.state_spreads) if n not in taken and spread]

    def period(self, state: int) -> float:
        """0 for a column that does not wrap."""
        return wrap.period if (wrap := self.state_wraps[state]) else 0.0

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for key, _ in self.state_columns))


def profile_actions(
    source: EpisodeSource, obs_keys: Sequence[str], action_keys: Sequence[str], episodes: Sequence[int]
) -> Profile:
    """Episodes with a NaN or an infinity are passed over."""
    widths = {key: math.prod(source.keys[key].shape) for key in obs_keys if source.keys[key].kind == "vector"}
    keys = [key for key, width in widths.items() if width <= MAX_STATE_WIDTH]
    frames = sum(source.episode_lengths[episode] for episode in episodes)
    sample = episodes[:: max(1, math.ceil(len(episodes) / MAX_EPISODES), frames // MAX_FRAMES)]
    read = {episode: read_trajectory(source, keys, action_keys, episode, MAX_FRAMES) for episode in sample}
    finite = {episode: each for episode, each in read.items() if all(np.isfinite(part).all() for part in each)}
    read = finite or {sample[0]: Trajectory(*map(np.nan_to_num, read[sample[0]]))}
    states, actions = zip(*read.values(), strict=True)
    state_columns = [(key, index) for key in keys for index in range(widths[key])]
    state_rotations, action_rotations = find_rotations(states), find_rotations(actions)
    flat = {key for key in keys if len(source.keys[key].shape) == 1}
    state_rotations = [
        r for r in state_rotations if len(own := {state_columns[c][0] for c in r.columns}) == 1 and own <= flat
    ]
    state_wraps, action_wraps = find_wraps(states, state_rotations), find_wraps(actions, action_rotations)
    trajectories = [Trajectory(unwrapped(s, state_wraps), unwrapped(a, action_wraps)) for s, a in read.values()]
    state_names, action_names = column_names(source, keys), column_names(source, action_keys)
    every = np.concatenate(actions).T
    columns = [
        ActionColumn(n, _kind_alone(x), wrap=w) for n, x, w in zip(action_names, every, action_wraps, strict=True)
    ]
    fps = source.fps or DEFAULT_FPS
    columns = _paired(columns, trajectories, fps, _namesakes(action_names, state_names))
    for number in (number for rotation in action_rotations for number in rotation.columns):
        columns[number] = replace(columns[number], kind="rotation")
    stacked = np.concatenate(states)
    spreads = stacked.std(0) * (np.ptp(stacked, axis=0) > 1e-6 * np.abs(stacked).max(0))
    return Profile(
        list(read),
        trajectories,
        fps,
        columns,
        action_rotations,
        state_columns,
        state_names,
        state_wraps,
        state_rotations,
        spreads,
    )


def read_trajectory(
    source: EpisodeSource, state_keys: Sequence[str], action_keys: Sequence[str], episode: int, max_frames: int = 0
) -> Trajectory:
    length = min(source.episode_lengths[episode], max_frames or source.episode_lengths[episode])

    def joined(keys: Sequence[str]) -> np.ndarray:
        parts = [source.read(key, episode, 0, length).reshape(length, -1) for key in keys]
        return np.hstack([np.empty((length, 0)), *parts])

    return Trajectory(joined(state_keys), joined(action_keys))


def column_names(source: EpisodeSource, keys: Sequence[str]) -> list[str]:
    """The dataset's own, where it has them."""
    widths = {key: math.prod(source.keys[key].shape) for key in keys}
    return [name for key in keys for name in source.columns.get(key) or [f"{key}[{n}]" for n in range(widths[key])]]


def _kind_alone(values: np.ndarray) -> Literal["constant", "switch", "unknown"]:
    low, high = values.min(), values.max()
    if high - low <= 1e-6 * np.abs(values).max():
        return "constant"
    return "switch" if np.mean(np.minimum(values - low, high - values) < 0.01 * (high - low)) > 0.98 else "unknown"


def _namesakes(action_names: Sequence[str], state_names: Sequence[str]) -> dict[int, int]:
    actions, states = ([NAME_SUFFIX.sub("", name.lower()) for name in names] for names in (action_names, state_names))
    return {n: states.index(name) for n, name in enumerate(actions) if states.count(name) == actions.count(name) == 1}


def _paired(
    columns: list[ActionColumn], trajectories: Sequence[Trajectory], fps: float, namesakes: dict[int, int]
) -> list[ActionColumn]:
    """Greedily, the surest pair first. Each state column is driven by one action column at most."""
    length = int(np.median([len(each.actions) for each in trajectories]))
    stride = max(1, min(round(STRIDE_SECONDS * fps), length // 8))
    usable = [each for each in trajectories if len(each.actions) > 2 * stride]
    if not usable or not usable[0].states.shape[1]:
        return columns
    states, actions = ([each[part] for each in usable] for part in (0, 1))
    lags = range(min(round(MAX_LAG_SECONDS * fps), length // 4) + 1)

    def changes(paths: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [x[stride:] - x[:-stride] for x in paths]

    def by_lag(x: Sequence[np.ndarray], y: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack([correlations(*_lagged(x, y, lag)) for lag in lags])

    # A target goes with its joint both in value and in change. An increment's running sum goes with it in change.
    moved, summed = changes(states), changes([a.cumsum(0) for a in actions])
    in_value, in_change = by_lag(actions, states), by_lag(changes(actions), moved)
    as_position = np.where(in_value * in_change > 0, np.abs(in_value + in_change) / 2, 0)
    fits_KLAS = np.stack([as_position, np.abs(by_lag(summed, moved))])  # K: as a position, as an increment; L lag
    best_AS = fits_KLAS.max((0, 1))
    for a, s in namesakes.items():
        best_AS[a, s] += 1
    best_AS[[column.kind == "constant" for column in columns]] = 0
    columns = list(columns)
    while best_AS.max() > MIN_CORRELATION:
        a, s = map(int, np.unravel_index(best_AS.argmax(), best_AS.shape))
        best_AS[a], best_AS[:, s] = 0, 0
        is_increment, lag = map(int, np.unravel_index(fits_KLAS[..., a, s].argmax(), fits_KLAS.shape[:2]))
        fit = float(fits_KLAS[is_increment, lag, a, s])
        x, y = _lagged(summed, moved, lag) if is_increment else _lagged(actions, states, lag)
        x, y = (values / (stride if is_increment else 1) for values in (x[:, a], y[:, s]))
        column = replace(columns[a], state=s, correlation=fit)
        if fit > MIN_CORRELATION:  # a namesake may hardly move
            gain = float(np.sign(np.cov(x, y)[0, 1]) * x.std() / y.std())
            column = replace(column, lag=lag, gain=gain, offset=float(x.mean() - gain * y.mean()))
            if column.kind != "switch" or (is_increment and fit > SURE_CORRELATION):
                column = replace(column, kind="increment" if is_increment else "position")
        columns[a] = column
    return columns


def _lagged(actions: Sequence[np.ndarray], states: Sequence[np.ndarray], lag: int) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([a[: max(0, len(a) - lag)] for a in actions]), np.concatenate([s[lag:] for s in states])


def correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(N,X) and (N,Y) -> (X,Y). 0 for a constant column."""
    x, y = ((v - v.mean(0)) / np.where(v.std(0) > 1e-9 * np.abs(v).max(0), v.std(0), np.inf) for v in (x, y))
    return x.T @ y / len(x)
