"""Finds what each action column is, and which state column it drives. Axes: N frames, S state, A action.

Nothing depends on a column's place or unit, nor on the frame rate: durations are shares of the motion's own time scale.
A wrong guess must cost no more than accuracy, so a column that may be a joint or something else is left `unknown`.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from diffpolicy.robot.rotations import Rotation, Wrap
from diffpolicy.robot.spec import SPEED_MARGIN, ActionColumn, Kind, RobotSpec, levels_of

WAYPOINTS_PER_TIME_SCALE = 10
MAX_LAG, COMPARED, START_UP = 12, 4, 3  # in waypoints: the lags tried, the span of a change, and a leader's first leap
MIN_CORRELATION, SURE_CORRELATION, TIE = 0.5, 0.99, 1e-9
MAX_TRANSIT_SHARE = 0.2  # of a two-level column's frames lie in the middle half of its range; of a ramp's, 0.5
ABRUPT, ABRUPT_WAYPOINTS = 0.9, 3  # of its range, within this time
STALLING = 0.08  # of its range: a joint follows its target far more closely than this
STALLING_BESIDE_JOINTS, MIN_STALLING = 15, 0.02  # times the error of a column that follows well; likewise of its range
PARKED = 0.05  # of the least that a joint moves
AT_ZERO, OFTEN = 0.002, 0.2  # of a column's range; of the frames
NAME_SUFFIX = re.compile(r"[._](pos|position|target|cmd|command|action|state)$")
GRIPPER_NAME = re.compile(r"grip|finger|jaw|claw|thumb|pinky|hand.?(index|middle|ring)|suction", re.IGNORECASE)
VELOCITY_NAME = re.compile(r"(^|[\W_])(q?vel|velocity|velocities|speed|twist|v[xyz])($|[\W_])", re.IGNORECASE)


class Trajectory(NamedTuple):
    states: np.ndarray
    """(N,S): the observed vectors side by side."""
    actions: np.ndarray


class StateColumn(NamedTuple):
    name: str
    place: tuple[str, int]
    wrap: Wrap | None


class Pair(NamedTuple):
    state: int
    is_increment: bool
    lag: int
    correlation: float


def waypoint_stride(episodes: Sequence[np.ndarray]) -> int:
    """The steps between waypoints that suit these actions (N,A): a tenth of a second, on a teleoperated arm.

    The time scale is how long the median column takes to move by its standard deviation within an episode.
    """
    variances = np.mean([each.var(0) for each in episodes], axis=0)
    moves, longest = variances > 1e-12 * np.abs(np.concatenate(episodes)).max(0) ** 2, max(map(len, episodes))
    lags = np.unique(np.geomspace(1, max(1, longest // 2), 60).round().astype(int))
    changes = [np.concatenate([(x[lag:] - x[:-lag]) ** 2 for x in episodes]).mean(0) for lag in lags if lag < longest]
    if not (moves.any() and changes):
        return 1
    reached = np.maximum.accumulate(changes) / np.where(moves, variances, 1)
    scales = np.array([np.interp(1, column, lags) for column in reached.T[moves]])
    scales = scales[scales > 2] if (scales > 2).any() else scales  # the others are the noise of parked joints
    return max(1, round(float(np.median(scales)) / WAYPOINTS_PER_TIME_SCALE))


def shortest_pulse(robot: RobotSpec, episodes: Sequence[np.ndarray]) -> float:
    """The steps for which a discrete column, such as a trigger, typically holds its briefest value."""
    pulses = [math.inf]
    for number in (n for n, each in enumerate(robot.columns) if each.values):
        series = [each[:, number] for each in episodes]
        changes = [np.flatnonzero(np.diff(each)) for each in series]
        if not _is_jitter(series) and (briefest := [np.diff(each).min() for each in changes if len(each) > 1]):
            pulses.append(float(np.median(briefest)))
    return min(pulses)


def _is_jitter(series: Sequence[np.ndarray]) -> bool:
    """Whether a column with few values changes too often to be a switch, as a servo's ticks do."""
    return bool(sum(np.count_nonzero(np.diff(each)) for each in series) > 0.1 * sum(map(len, series)))


def detect_robot(
    trajectories: Sequence[Trajectory],
    stride: int,
    names: Sequence[str],
    states: Sequence[StateColumn],
    wraps: Sequence[Wrap | None],
    rotations: Sequence[Rotation],
) -> RobotSpec:
    """Angles come unwrapped. Limits are left to `RobotSpec.with_limits`."""
    series = [[each.actions[:, n] for each in trajectories] for n in range(len(names))]
    is_constant = [np.ptp(values) <= 1e-6 * np.abs(values).max() for values in map(np.concatenate, series)]
    namesakes = _namesakes(names, [each.name for each in states])
    pairs = _pairs(trajectories, stride, namesakes, is_constant)
    columns = [ActionColumn(name=name, wrap=wrap) for name, wrap in zip(names, wraps, strict=True)]
    for number, pair in pairs.items():
        found: dict[str, Any] = {"state": states[pair.state].place, "correlation": pair.correlation}
        if pair.correlation > MIN_CORRELATION:  # a namesake may hardly move
            both = series[number], [each.states[:, pair.state] for each in trajectories], pair.lag
            relation = _increment_relation if pair.is_increment else _target_relation
            found |= {"lag": pair.lag} | relation(*both, stride)
            if (wrap := states[pair.state].wrap) and not wraps[number] and not pair.is_increment:
                commands, turn = np.concatenate(series[number]), abs(found["gain"]) * wrap.period
                found["state_wrap"] = Wrap(turn, float(commands.min() + commands.max()) / 2)
                if np.ptp(commands) >= turn:  # then a reading does not tell which turn the joint is on
                    found["tolerance"] = found["max_lead"] = None
        columns[number] = columns[number].model_copy(update=found)
    turning = {number for rotation in rotations for number in rotation.columns}
    moving = {n: _Shape.of(series[n], stride) for n in range(len(names)) if not is_constant[n] and n not in turning}
    kinds = _kinds(columns, moving)
    for number, column in enumerate(columns):
        column.kind = "rotation" if number in turning else kinds.get(number, "constant")
        column.values = moving[number].levels if number in moving and not column.wrap else []
        if column.kind in ("rotation", "discrete") or len(column.values) == 2:  # no state says which to hold
            column.tolerance = column.max_lead = None
    _pair_parked_joints(columns, trajectories, [each.place for each in states], namesakes)
    return RobotSpec(columns=columns, rotations=list(rotations))


def _pair_parked_joints(
    columns: list[ActionColumn],
    trajectories: Sequence[Trajectory],
    places: Sequence[tuple[str, int]],
    namesakes: dict[int, int],
) -> None:
    """A joint that no demonstration moves must still be brought to its place at the others' speed."""
    states, actions = map(np.concatenate, zip(*trajectories, strict=True))
    joints = [n for n, each in enumerate(columns) if each.kind == "position" and abs(each.gain - 1) < 0.1]
    if not joints:
        return
    steps = np.max([np.abs(np.diff(each.actions, axis=0)).max(0, initial=0) for each in trajectories], axis=0)
    near, step = PARKED * np.ptp(actions[:, joints], axis=0).min(), SPEED_MARGIN * float(steps[joints].min())
    for number, column in enumerate(columns):
        is_switch = column.values and not _is_jitter([each.actions[:, number] for each in trajectories])
        if is_switch or column.kind not in ("constant", "discrete", "unknown"):
            continue
        # Without names, its reading lies among the joints' readings as its command does among their commands.
        key, first = columns[joints[0]].state or ("", 0)
        place = places[namesakes[number]] if number in namesakes else (key, first + number - joints[0])
        if place not in places or any(each.state == place for each in columns if each is not column):
            continue
        error = float(np.abs(actions[:, number] - states[:, places.index(place)]).max())
        if max(error, np.ptp(actions[:, number])) < near:
            column.kind, column.values = "constant" if column.kind == "constant" else "unknown", []
            column.state, column.gain, column.offset, column.tolerance = place, 1.0, 0.0, error
            column.max_step, column.max_lead = step, step + error


def correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """(N,X) and (N,Y) -> (X,Y). 0 for a constant column."""
    (x, x_lengths), (y, y_lengths) = map(_centred, (x, y))
    return x.T @ y / x_lengths[:, None] / y_lengths


def _centred(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Less their means, and each column's length then. That is infinite where only rounding is left."""
    centred = values - (mean := values.mean(0))
    lengths = np.sqrt(np.einsum("nc,nc->c", centred, centred))
    return centred, np.where(lengths > 1e-9 * len(values) ** 0.5 * np.abs(mean), lengths, np.inf)


class _Shape(NamedTuple):
    """Of one action column, in a typical episode."""

    levels: list[float]
    span: float
    transit: float
    """The share of the frames in the middle half of its range."""
    is_abrupt: bool
    at_zero: float
    """The share of the frames at zero; but 0 unless episodes start and end there, as a velocity does."""

    @classmethod
    def of(cls, series: Sequence[np.ndarray], stride: int) -> "_Shape":
        values, steps = np.concatenate(series), ABRUPT_WAYPOINTS * stride
        scaled = [(x - x.min()) / np.ptp(x) for x in series if np.ptp(x)]
        transit = np.median([np.mean(np.abs(x - 0.5) < 0.25) for x in scaled] or 0)
        leap = np.median([np.abs(x[steps:] - x[:-steps]).max(initial=0) for x in scaled] or 0)
        near = AT_ZERO * np.ptp(values)
        rests = np.median([np.abs(each[[0, -1]]) for each in series], axis=0).max() <= near
        at_zero = rests * np.mean(np.abs(values) <= near)
        return cls(levels_of(values), float(np.ptp(values)), float(transit), bool(leap > ABRUPT), float(at_zero))


def _kinds(columns: Sequence[ActionColumn], shapes: dict[int, _Shape]) -> dict[int, Kind]:
    """A gripper and a measured velocity follow their state columns as a joint does, so their shapes must tell."""
    errors = [error / shape.span for n, shape in shapes.items() if (error := columns[n].tolerance) is not None]
    stalling = float(np.clip(STALLING_BESIDE_JOINTS * np.quantile(errors or 0, 0.25), MIN_STALLING, STALLING))
    kinds = {number: _evident_kind(columns[number], shape, stalling) for number, shape in shapes.items()}
    joints = [shapes[number] for number, kind in kinds.items() if kind == "position"]
    has_gripper, has_arm = "gripper" in kinds.values(), any(not each.at_zero for each in joints)
    two_level = min(MAX_TRANSIT_SHARE, max((each.transit for each in joints), default=0) / 2)
    for number, shape in shapes.items():
        may_be_velocity = shape.at_zero > OFTEN * has_arm  # a joint may start and end at zero, but seldom stays there
        if kinds[number] == "position" and (may_be_velocity or (shape.transit <= two_level and not has_gripper)):
            kinds[number] = "unknown"
    return kinds


def _evident_kind(column: ActionColumn, shape: _Shape, stalling: float) -> Kind:
    is_followed, is_target = column.correlation > MIN_CORRELATION, column.tolerance is not None
    is_switch = len(shape.levels) == 2 or not shape.transit
    if is_followed and not is_target and (not is_switch or column.correlation > SURE_CORRELATION):
        return "increment"
    if VELOCITY_NAME.search(column.name):
        return "velocity"
    if GRIPPER_NAME.search(column.name):
        return "gripper"
    if shape.levels and (is_switch or not is_followed):
        return "discrete"
    if (column.tolerance or 0) > stalling * shape.span and shape.transit < 1.5 * MAX_TRANSIT_SHARE:
        return "gripper"  # its fingers stop at the object
    if shape.at_zero and (shape.is_abrupt or not is_target):
        return "velocity"
    if shape.is_abrupt and shape.transit < MAX_TRANSIT_SHARE:
        return "gripper"
    return "position" if is_target else "unknown"


def _namesakes(action_names: Sequence[str], state_names: Sequence[str]) -> dict[int, int]:
    actions, states = ([NAME_SUFFIX.sub("", name.lower()) for name in names] for names in (action_names, state_names))
    return {n: states.index(name) for n, name in enumerate(actions) if states.count(name) == actions.count(name) == 1}


def _span(episodes: Sequence[np.ndarray], stride: int) -> int:
    """The steps over which changes are compared: enough to rise above sensor noise."""
    return max(1, min(COMPARED * stride, int(np.median([len(each) for each in episodes])) // 8))


def _pairs(
    trajectories: Sequence[Trajectory], stride: int, namesakes: dict[int, int], is_constant: Sequence[bool]
) -> dict[int, Pair]:
    """Greedily, the surest pair first. Each state column is driven by one action column at most."""
    span = _span([each.actions for each in trajectories], stride)
    length = int(np.median([len(each.actions) for each in trajectories]))
    usable = [each for each in trajectories if len(each.actions) > 2 * span]
    if not usable or not usable[0].states.shape[1]:
        return {}
    states, actions = ([each[part] for each in usable] for part in (0, 1))
    lags = [0, *range(1, min(MAX_LAG * stride, length // 4) + 1, max(1, stride // 5))]

    def by_lag(x: Sequence[np.ndarray], y: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack([correlations(*_lagged(x, y, lag)) for lag in lags])

    # A target goes with its joint both in value and in change. An increment's running sum goes with it in change.
    moved, summed = _changes(states, span), _changes([a.cumsum(0) for a in actions], span)
    in_value, in_change = by_lag(actions, states), by_lag(_changes(actions, span), moved)
    as_position = np.where(in_value * in_change > 0, np.abs(in_value + in_change) / 2, 0)
    # What goes with an action at once, and only loosely, is a sensor that the action responds to.
    as_position[:, (as_position.argmax(0) == 0) & (as_position[0] < SURE_CORRELATION)] = 0
    fits_KLAS = np.stack([as_position, np.abs(by_lag(summed, moved))])  # K: as a position, as an increment; L lag
    best_AS, pairs = fits_KLAS.max((0, 1)), dict[int, Pair]()
    for a, s in namesakes.items():
        best_AS[a, s] += 1
    best_AS[list(is_constant)] = 0
    while best_AS.max() > MIN_CORRELATION:
        # Two grippers may get the very same commands. Then each one's reading lies where the other pairs suggest.
        shift = np.median([pair.state - number for number, pair in pairs.items()] or 0)
        a, s = min(np.argwhere(best_AS > best_AS.max() - TIE).tolist(), key=lambda pair: abs(pair[1] - pair[0] - shift))
        best_AS[a], best_AS[:, s] = 0, 0
        is_increment, lag = np.unravel_index(fits_KLAS[..., a, s].argmax(), fits_KLAS.shape[:2])
        pairs[a] = Pair(s, bool(is_increment), lags[lag], float(fits_KLAS[is_increment, lag, a, s]))
    return pairs


def _increment_relation(actions: list[np.ndarray], states: list[np.ndarray], lag: int, stride: int) -> dict[str, float]:
    span = _span(actions, stride)
    x, y = _lagged(_changes([each.cumsum() for each in actions], span), _changes(states, span), lag)
    gain = float(np.sign(np.cov(x, y)[0, 1]) * x.std() / y.std())
    return {"gain": gain, "offset": float(x.mean() - gain * y.mean()) / span}


def _target_relation(actions: list[np.ndarray], states: list[np.ndarray], lag: int, stride: int) -> dict[str, float]:
    """The command that holds the robot still. The state's next changes take the lag out of the fit."""
    now, commands = np.concatenate(states), np.concatenate(actions)
    ahead = [np.concatenate([x[np.minimum(np.arange(len(x)) + n, len(x) - 1)] for x in states]) for n in (1, lag + 1)]
    regressors = np.column_stack([now - now.mean(), *(each - now for each in ahead), np.ones_like(now)])
    weights = np.linalg.lstsq(regressors, commands, rcond=None)[0]
    gain, offset = float(weights[0]), float(weights[-1] - weights[0] * now.mean())
    leads = [np.abs(a - gain * s - offset) for a, s in zip(actions, states, strict=True)]
    step = max(np.abs(np.diff(each)).max(initial=0) for each in actions)
    return {
        "gain": gain,
        "offset": offset,
        "tolerance": float(np.abs(commands - regressors @ weights).mean()),
        "max_lead": SPEED_MARGIN
        * float(max(step, *(each[min(START_UP * stride, len(each) // 2) :].max() for each in leads))),
    }


def _changes(paths: Sequence[np.ndarray], span: int) -> list[np.ndarray]:
    return [x[span:] - x[:-span] for x in paths]


def _lagged(actions: Sequence[np.ndarray], states: Sequence[np.ndarray], lag: int) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([a[: max(0, len(a) - lag)] for a in actions]), np.concatenate([s[lag:] for s in states])
