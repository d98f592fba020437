"""A sample of a dataset's vectors and what it shows of the robot, which the recipe and the reports work from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diffpolicy.data.source import EpisodeSource
from diffpolicy.robot.detection import (
    MIN_CORRELATION,
    StateColumn,
    Trajectory,
    detect_robot,
    shortest_pulse,
    waypoint_stride,
)
from diffpolicy.robot.rotations import Rotation, Wrap, find_rotations, find_wraps, unwrapped
from diffpolicy.robot.spec import Kind, RobotSpec

MAX_EPISODES, MAX_FRAMES, MAX_STATE_WIDTH = 250, 40_000, 256
MAX_WAYPOINT_SECONDS = 0.15  # however slow the motion, so that the robot still reacts in time
USUAL_WAYPOINT_RATE = 10.0


@dataclass(frozen=True)
class Profile:
    episodes: list[int]
    """An even sample."""
    trajectories: list[Trajectory]
    """Theirs, with angles unwrapped."""
    stride: int
    """The steps between waypoints that suit the motion."""
    fps: float
    """Where the data does not say, a guess from the motion."""
    robot: RobotSpec
    state_columns: list[tuple[str, int]]
    """Each one's key, and its index in that key's flattened values."""
    state_names: list[str]
    state_wraps: list[Wrap | None]
    state_rotations: list[Rotation]
    state_spreads: np.ndarray
    """Standard deviations."""

    def driven(self, *kinds: Kind) -> dict[int, int]:
        """For each action column of these kinds, or of any, the state column that it drives."""
        return {
            number: self.state_columns.index(column.state)
            for number, column in enumerate(self.robot.columns)
            if column.state in self.state_columns and (column.kind in kinds or not kinds)
        }

    def undriven(self) -> list[int]:
        """The state columns that vary, less those that go with an action or belong to a rotation."""
        followed = [state for n, state in self.driven().items() if self.robot.columns[n].correlation > MIN_CORRELATION]
        taken = {*followed, *(n for each in self.state_rotations for n in each.columns)}
        return [n for n, spread in enumerate(self.state_spreads) if n not in taken and spread]

    def period(self, state: int) -> float:
        """0 for a column that does not wrap."""
        return wrap.period if (wrap := self.state_wraps[state]) else 0.0

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for key, _ in self.state_columns))

    def unwrapped(self, trajectory: Trajectory) -> Trajectory:
        return Trajectory(*map(unwrapped, trajectory, (self.state_wraps, [each.wrap for each in self.robot.columns])))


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
    stride = waypoint_stride([each.actions for each in trajectories])
    if source.fps:
        stride = min(stride, max(1, int(MAX_WAYPOINT_SECONDS * source.fps)))
    state_names = column_names(source, keys)
    named_states = list(map(StateColumn, state_names, state_columns, state_wraps))
    robot = detect_robot(
        trajectories, stride, column_names(source, action_keys), named_states, action_wraps, action_rotations
    )
    stacked = np.concatenate(states)
    return Profile(
        episodes=list(read),
        trajectories=trajectories,
        stride=int(min(stride, shortest_pulse(robot, actions))),
        fps=source.fps or USUAL_WAYPOINT_RATE * stride,
        robot=robot,
        state_columns=state_columns,
        state_names=state_names,
        state_wraps=state_wraps,
        state_rotations=state_rotations,
        state_spreads=stacked.std(0) * (np.ptp(stacked, axis=0) > 1e-6 * np.abs(stacked).max(0)),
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
