"""Finds, among the state columns that no action drives, the objects that the robot moves and where it leaves them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from diffpolicy.data.profile import Profile, correlations
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.recipe.spacing import nearest
from diffpolicy.utils.text import listed

STRIDE_SECONDS = 0.2
MOVING = 0.01  # of a column's standard deviation, in a stride
MIN_CORRELATION, MIN_MOVING_FRAMES = 0.5, 50
MAX_MOVING_SHARE = 0.8  # of the robot's moving frames: what moves in more of them is part of the robot
MIN_EPISODES, AGREEMENT, MIN_SCATTER = 8, 0.25, 0.5  # of a goal; the last two in standard deviations
SMALL_DISTANCE = 0.1  # in standard deviations
MAX_FRAME_ERROR = 0.9  # of the error without the frame
MAX_COMPARED = 3000


class Follower(NamedTuple):
    """A state column that moves with the `driven` one while the robot holds or pushes its object."""

    driven: int
    column: int
    gain: float
    offset: float
    """driven = gain * column + offset, at the object."""


class Frame(NamedTuple):
    """An object's pose in the plane that the robot moves in."""

    axes: list[Follower]
    scales: list[float]
    """Bring the two driven columns to one unit."""
    angle: int
    radians: float
    """Per unit of the angle, from the first axis towards the second."""


def objects(context: Context) -> Choice:
    profile = context.dataset.profile
    followers = _followers(profile)
    if not followers:
        return None, ""
    names = listed([profile.state_names[each.column] for each in followers])
    if frame := _frame(profile, followers):
        return _in_frame(context, frame), f"in the frame of the object at {names}, which explains its motion better"
    offsets = [_sum(profile, -each.offset, {each.driven: 1, each.column: -each.gain}) for each in followers]
    return {"name": "linear", "observations": {"object offsets": offsets}}, f"the robot's offsets from {names}"


def goal(context: Context) -> Choice:
    profile, goals = context.dataset.profile, _goals(context)
    if not goals or any(each["name"] == "goal" for each in context.transforms("objects")):
        return None, ""
    columns = [
        [*profile.state_columns[n], value, SMALL_DISTANCE * profile.state_spreads[n], _period(profile, n)]
        for n, value in goals.items()
    ]
    names = listed([profile.state_names[n] for n in goals])
    return {"name": "goal_distance", "columns": columns}, f"the demonstrations end alike in {names}"


def _goals(context: Context) -> dict[int, float]:
    """The columns that start anywhere and end alike, each with its usual ending."""
    profile, goals = context.dataset.profile, {}
    starts, endings = (np.stack([each.states[end] for each in profile.trajectories]) for end in (0, -1))
    for n in profile.undriven() if len(endings) >= MIN_EPISODES else []:
        spread, period = profile.state_spreads[n], _period(profile, n)
        middle = endings[np.abs(_shortest(endings[:, n, None] - endings[:, n], period)).sum(0).argmin(), n]  # a median
        misses = _shortest(endings[:, n] - middle, period)
        scatter = np.median(np.abs(_shortest(starts[:, n, None] - starts[:, n], period)))
        if np.quantile(np.abs(misses), 0.9) < AGREEMENT * spread and scatter > MIN_SCATTER * spread:
            goals[n] = float(middle + misses[np.abs(misses) < AGREEMENT * spread].mean())
    return goals


def _followers(profile: Profile) -> list[Follower]:
    """For each driven column, the undriven one whose changes go with its own most closely, if any does."""
    driven, found = profile.driven("position", "increment"), {}
    states, changes = _motion(profile)
    is_moving = np.abs(changes) > MOVING * profile.state_spreads
    robot_moves = is_moving[:, driven].any(axis=1)
    for column in profile.undriven() if driven else []:
        moving = is_moving[:, column]
        if profile.state_wraps[column] or not MIN_MOVING_FRAMES < moving.sum() < MAX_MOVING_SHARE * robot_moves.sum():
            continue
        in_change, in_value = (
            correlations(x[moving][:, driven], x[moving][:, [column]])[:, 0] for x in (changes, states)
        )
        fits = np.where(in_change * in_value > 0, np.minimum(np.abs(in_change), np.abs(in_value)), 0)
        if fits.max() > MIN_CORRELATION:
            found[driven[fits.argmax()], column] = fits.max()
    best = dict(sorted(found, key=found.__getitem__))
    return [_calibrated(states, changes, is_moving[:, column], each, column) for each, column in sorted(best.items())]


def _calibrated(
    states: np.ndarray,
    changes: np.ndarray,
    moving: np.ndarray,
    driven: int,
    column: int,
    radians: np.ndarray | None = None,
) -> Follower:
    """The point of contact turns with the object, so its `radians` (N,2), before and after, are allowed for."""
    circle = np.zeros((len(states), 2, 0)) if radians is None else np.stack([np.cos(radians), np.sin(radians)], -1)
    gain = _fit(changes[moving, driven], changes[moving, column], (circle[:, 1] - circle[:, 0])[moving])
    offset = _fit((states[:, driven] - gain * states[:, column])[moving], np.ones(moving.sum()), circle[moving, 0])
    return Follower(driven, column, gain, offset)


def _frame(profile: Profile, followers: Sequence[Follower]) -> Frame | None:
    """The frame in which the robot's place best predicts the object's motion, if it beats the world's."""
    targets = profile.driven("position")
    can_turn = not profile.action_rotations and not any(each.wrap for each in profile.actions)
    if len(followers) != 2 or not can_turn or any(each.driven not in targets for each in followers):
        return None
    states, changes = _motion(profile)
    columns = [each.column for each in followers]
    moving = (np.abs(changes) > MOVING * profile.state_spreads)[:, columns].any(axis=1)
    scales = [float(1 / changes[:, each.driven].std()) for each in followers]
    errors = {}
    for angle in (n for n in profile.undriven() if profile.state_wraps[n]):
        turn = math.tau / _period(profile, angle)
        radians = turn * np.stack([states[:, angle], states[:, angle] + changes[:, angle]], axis=1)
        axes = [_calibrated(states, changes, moving, each.driven, each.column, radians) for each in followers]
        frames = [Frame(axes, scales, angle, sign * turn) for sign in (0, 1, -1)]
        plain, *turned = (_motion_error(frame, states[moving], changes[moving]) for frame in frames)
        errors |= {error / plain: frame for error, frame in zip(turned, frames[1:], strict=True)}
    return errors[min(errors)] if errors and min(errors) < MAX_FRAME_ERROR else None


def _motion_error(frame: Frame, states: np.ndarray, changes: np.ndarray) -> float:
    """Of taking the object's turn from the frame, in the other half of the data, where the robot pushed it alike."""
    step = 1 + len(states) // MAX_COMPARED
    states, changes = states[::step], changes[::step]

    def local(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        point = (x * frame.scales[0] + 1j * y * frame.scales[1]) * np.exp(-1j * frame.radians * states[:, frame.angle])
        return np.stack([point.real, point.imag], axis=1)

    place = local(*(states[:, a.driven] - a.gain * states[:, a.column] - a.offset for a in frame.axes))
    push = local(*(changes[:, axis.driven] for axis in frame.axes))
    points, half = torch.from_numpy(np.hstack([place, push])), torch.arange(len(states)) < len(states) / 2
    neighbours = nearest(points, points, half[:, None] == half).indices.numpy()
    return float(np.abs(changes[neighbours, frame.angle] - changes[:, frame.angle]).mean())


def _in_frame(context: Context, frame: Frame) -> list[dict[str, Any]]:
    profile, goals, axes = context.dataset.profile, _goals(context), list(zip(frame.axes, frame.scales, strict=True))
    pose = [(axis.column, axis.gain * scale, axis.offset * scale) for axis, scale in axes]
    pose.append((frame.angle, frame.radians, 0.0))
    actions = []
    for axis, scale in axes:
        number, action = next((n, each) for n, each in enumerate(profile.actions) if each.state == axis.driven)
        actions.append([number, scale / action.gain, -scale * action.offset / action.gain])
    observations = {
        "tool": [_sum(profile, 0, {axis.driven: scale}) for axis, scale in axes],
        "object pose": [_sum(profile, offset, {column: gain}) for column, gain, offset in pose],
    }
    chosen: list[dict[str, Any]] = [{"name": "linear", "observations": observations, "actions": actions}]
    if has_goal := all(column in goals for column, _, _ in pose):
        value = [gain * goals[column] + offset for column, gain, offset in pose]
        chosen.append({"name": "goal", "key": "object pose", "into": "object goal", "value": value, "hindsight": True})
    small = SMALL_DISTANCE * np.mean([abs(gain) * profile.state_spreads[column] for column, gain, _ in pose[:2]])
    planar = {"origin": "object pose", "points": ["tool"], "poses": ["object goal"] * has_goal, "keep_world": True}
    return [
        *chosen,
        {"name": "planar_frame", **planar, "fine_length": float(small), "fine_angle": SMALL_DISTANCE},
        {"name": "relative_actions", "anchor": "tool"},
    ]


def _motion(profile: Profile) -> tuple[np.ndarray, np.ndarray]:
    """States (N,S), and their changes over the next stride."""
    stride, paths = max(1, round(STRIDE_SECONDS * profile.fps)), [each.states for each in profile.trajectories]
    return np.concatenate([x[:-stride] for x in paths]), np.concatenate([x[stride:] - x[:-stride] for x in paths])


def _fit(target: np.ndarray, regressor: np.ndarray, others: np.ndarray) -> float:
    return float(np.linalg.lstsq(np.column_stack([regressor, others]), target, rcond=None)[0][0])


def _sum(profile: Profile, constant: float, weights: dict[int, float]) -> list[Any]:
    return [constant, [[weight, *profile.state_columns[column]] for column, weight in weights.items()]]


def _period(profile: Profile, column: int) -> float:
    return wrap.period if (wrap := profile.state_wraps[column]) else 0.0


def _shortest(changes: np.ndarray, period: float) -> np.ndarray:
    return changes - period * np.round(changes / period) if period else changes
