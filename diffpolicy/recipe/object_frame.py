"""Finds an object that the robot's tool moves and turns in a plane, so that the policy can act in the object's frame.

A push then looks the same wherever the object lies, which multiplies what each demonstration teaches.
"""

import math
from collections import defaultdict
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from diffpolicy.data.profile import Profile
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.robot.detection import correlations
from diffpolicy.utils.text import listed

STRIDE_WAYPOINTS = 2
MOVING = 0.01  # of a column's standard deviation, in a stride
MIN_CORRELATION, MIN_MOVING_FRAMES, MAX_COMPARED = 0.5, 50, 3000
SLIPS = np.arange(0.6, 1.11, 0.05)  # the object's speed over the tool's
MAX_ERROR = 0.8  # of the least error without a frame
MIN_EPISODES = 8  # to find a goal in
AGREEMENT, MIN_SCATTER, SMALL_DISTANCE = 0.25, 0.5, 0.1  # in a column's standard deviations


class Motion(NamedTuple):
    states: np.ndarray
    changes: np.ndarray
    """(N,S): over the next stride."""


class Axis(NamedTuple):
    """Two state columns: tool = gain * object + offset, where the tool is at the object's origin."""

    tool: int
    object: int
    gain: float
    offset: float
    scale: float
    """Brings both axes to one unit."""


class Frame(NamedTuple):
    axes: list[Axis]
    angle: int
    radians: float
    """Per unit of the angle, from the first axis towards the second."""


def object_frame(context: Context) -> Choice:
    profile = context.dataset.profile
    if not (frame := find_frame(profile)):
        return None, ""
    names = listed([profile.state_names[n] for n in (*(axis.object for axis in frame.axes), frame.angle)])
    return _transforms(profile, frame), f"acts in the frame of an object whose pose is {names}"


def find_frame(profile: Profile) -> Frame | None:
    """The frame in which a push best predicts the object's turn, if it does so better than the world's frame."""
    angles = [n for n in profile.undriven() if profile.period(n)]
    if not angles or profile.robot.rotations or any(column.wrap for column in profile.robot.columns):
        return None
    stride, paths = STRIDE_WAYPOINTS * profile.stride, [each.states for each in profile.trajectories]
    motion = Motion(*map(np.concatenate, zip(*((x[:-stride], x[stride:] - x[:-stride]) for x in paths), strict=True)))
    is_moving = np.abs(motion.changes) > MOVING * profile.state_spreads
    pairs = _followers(profile, motion, is_moving)
    if len(pairs) != 2:
        return None
    rows = np.flatnonzero(is_moving[:, list(pairs.values())].any(axis=1))
    pushes = Motion(*(values[rows[:: 1 + len(rows) // MAX_COMPARED]] for values in motion))
    frames = []
    for angle, slip in product(angles, SLIPS):
        turn = math.tau / profile.period(angle)
        axes = [_axis(pushes, *pair, slip, turn * pushes.states[:, angle]) for pair in pairs.items()]
        frames += [Frame(axes, angle, sign * turn) for sign in (0, 1, -1)]
    errors = np.array([_turn_error(frame, pushes) for frame in frames]).reshape(len(angles), len(SLIPS), 3)
    shares = errors / errors[..., :1].min(axis=1, keepdims=True)
    return frames[shares.argmin()] if shares.min() < MAX_ERROR else None


def _followers(profile: Profile, motion: Motion, is_moving: np.ndarray) -> dict[int, int]:
    """For each column with a position target, the undriven one that goes with it whenever that one moves."""
    tools, fits = list(profile.driven("position").values()), {}
    for column in profile.undriven() if tools else []:
        rows = is_moving[:, column]
        if not profile.period(column) and rows.sum() > MIN_MOVING_FRAMES:
            fit = np.abs([correlations(x[rows][:, tools], x[rows][:, [column]])[:, 0] for x in motion]).min(0)
            fits[tools[fit.argmax()], column] = fit.max()
    return dict(pair for pair in sorted(fits, key=fits.__getitem__) if fits[pair] > MIN_CORRELATION)


def _axis(pushes: Motion, tool: int, column: int, slip: float, radians: np.ndarray) -> Axis:
    """The object's origin may lie to one side of where it is pushed, and that side turns with it."""
    states, changes = pushes
    gain = slip * changes[:, tool] @ changes[:, column] / (changes[:, column] @ changes[:, column])
    regressors = np.column_stack([np.ones_like(radians), np.cos(radians), np.sin(radians)])
    offset = np.linalg.lstsq(regressors, states[:, tool] - gain * states[:, column], rcond=None)[0][0]
    return Axis(tool, column, float(gain), float(offset), float(1 / changes[:, tool].std()))


def _turn_error(frame: Frame, pushes: Motion) -> float:
    """Of taking each turn from the most similar push in the other half of the data."""
    states, changes = pushes

    def in_frame(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        point = x * frame.axes[0].scale + 1j * y * frame.axes[1].scale
        point = point * np.exp(-1j * frame.radians * states[:, frame.angle])
        return [point.real, point.imag]

    place = in_frame(*(states[:, axis.tool] - axis.gain * states[:, axis.object] - axis.offset for axis in frame.axes))
    push = in_frame(*(changes[:, axis.tool] for axis in frame.axes))
    points, turns = torch.tensor(np.column_stack([*place, *push])), changes[:, frame.angle]
    half = len(points) // 2
    neighbours = torch.cdist(points[half:], points[:half]).argmin(dim=1).numpy()
    return float(np.abs(turns[neighbours] - turns[half:]).mean())


def _transforms(profile: Profile, frame: Frame) -> list[dict[str, Any]]:
    pose = [(axis.object, axis.gain * axis.scale, axis.offset * axis.scale) for axis in frame.axes]
    pose.append((frame.angle, frame.radians, 0.0))
    drivers = {state: (number, profile.robot.columns[number]) for number, state in profile.driven().items()}
    actions = [(*drivers[axis.tool], axis.scale) for axis in frame.axes]
    converted = [(number, scale / each.gain, -scale * each.offset / each.gain) for number, each, scale in actions]
    gathered = {
        "tool": [(*profile.state_columns[axis.tool], axis.scale, 0.0) for axis in frame.axes],
        "object pose": [(*profile.state_columns[column], gain, offset) for column, gain, offset in pose],
    }
    goals, goal = find_goals(profile), []
    if all(column in goals for column, _, _ in pose):
        value = [gain * goals[column] + offset for column, gain, offset in pose]
        goal = [{"name": "goal", "key": "object pose", "into": "object goal", "value": value, "hindsight": True}]
    length = np.mean([abs(gain) * profile.state_spreads[column] for column, gain, _ in pose[:2]])
    planar = {
        "name": "planar_frame",
        "origin": "object pose",
        "points": ["tool"],
        "poses": [each["into"] for each in goal],
        "fine_length": SMALL_DISTANCE * float(length),
        "fine_angle": SMALL_DISTANCE,
        "keep_world": True,
    }
    hidden = defaultdict(list)  # beside the frame, the recorded columns only help to memorise episodes
    for key, column, _, _ in (each for columns in gathered.values() for each in columns):
        hidden[key].append(column)
    return [
        {"name": "affine", "observations": gathered, "actions": converted},
        {"name": "ignore_columns", "columns": hidden},
        *goal,
        planar,
        {"name": "relative_actions", "anchor": "tool"},
    ]


def find_goals(profile: Profile) -> dict[int, float]:
    """The usual ending of each column that starts anywhere and ends alike."""
    goals = {}
    for n in profile.undriven() if len(profile.trajectories) >= MIN_EPISODES else []:
        starts, ends = (np.array([each.states[end, n] for each in profile.trajectories]) for end in (0, -1))
        spread, apart = profile.state_spreads[n], _differences(ends, profile.period(n))
        median = np.abs(apart).sum(1).argmin()
        agree = np.abs(apart[median]) < AGREEMENT * spread
        if agree.mean() >= 0.9 and np.median(np.abs(_differences(starts, profile.period(n)))) > MIN_SCATTER * spread:
            goals[n] = float(ends[median] + apart[median, agree].mean())
    return goals


def _differences(values: np.ndarray, period: float) -> np.ndarray:
    """(N,N): from each value to each other, the short way round."""
    differences = values - values[:, None]
    return differences - period * np.round(differences / period) if period else differences
