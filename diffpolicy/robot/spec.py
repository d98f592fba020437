"""The one description of a robot's actions. It is saved with the policy, and the controller reads it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from diffpolicy.registry import STRICT, validate
from diffpolicy.robot.rotations import Rotation, Wrap
from diffpolicy.utils.errors import require, suggest
from diffpolicy.utils.text import listed

Kind = Literal["position", "increment", "velocity", "gripper", "rotation", "discrete", "constant", "unknown"]
KINDS: dict[Kind, str] = {
    "position": "position targets",
    "increment": "increments or velocities of an observed position",
    "velocity": "velocities",
    "gripper": "grippers",
    "rotation": "rotations",
    "discrete": "discrete",
    "constant": "constant",
    "unknown": "of no clear kind",
}
RANGE_MARGIN = 0.05  # of the demonstrated range, on either side of a position target's
SPEED_MARGIN = 1.5  # times the largest demonstrated step
MIN_SPEED = 0.01  # of the range in a step, for a column that never changes within an episode
MAX_LEVELS = 32


class ActionColumn(BaseModel):
    """Whatever its kind, a command keeps to the limits. Only a position target is smoothed and joined."""

    model_config = STRICT

    name: str
    kind: Kind = "unknown"
    low: float | None = None
    high: float | None = None
    max_step: PositiveFloat | None = None
    values: list[float] = []
    """If there are any, a command is always one of them."""
    wrap: Wrap | None = None
    state: tuple[str, NonNegativeInt] | None = None
    """The key and the flattened column of the observation that it drives."""
    gain: float = 1.0
    offset: float = 0.0
    """action = gain * state + offset; for an increment, gain * (the state's change in a step) + offset."""
    state_wrap: Wrap | None = None
    """If the state wraps and the commands do not: a turn in the commands' units, and the middle of their range."""
    lag: NonNegativeInt = 0
    """Steps until the state shows a command."""
    correlation: float = 0.0
    tolerance: NonNegativeFloat | None = None
    """The error of that relation. None if the state does not tell which command would hold the robot as it is."""
    max_lead: PositiveFloat | None = None
    """How far a command may be from the one that would."""

    def with_limits(self, low: float, high: float, step: float) -> Self:
        """From the demonstrated range and largest step."""
        if self.kind == "rotation":
            return self
        margin = RANGE_MARGIN * (high - low) * (self.kind == "position")
        limits = {} if self.wrap else {"low": low - margin, "high": high + margin}
        max_step = max(SPEED_MARGIN * step, MIN_SPEED * (high - low), self.max_step or 0)
        is_free = self.kind == "discrete" or len(self.values) == 2 or not max_step
        return self.model_copy(update=limits | {"max_step": None if is_free else max_step})

    def declare_angle(self, period: float, middle: float) -> None:
        self.wrap, self.low, self.high, self.values = Wrap(period, middle), None, None, []

    def covering(self, other: Self) -> Self:
        """With limits that allow whatever either allows."""
        if self.kind == "constant" != other.kind:  # data in which a joint rests says nothing about it
            return other.covering(self)
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in ("low", "high", "max_step", "max_lead")}
        wider = {name: (min if name == "low" else max)(pair) for name, pair in pairs.items() if None not in pair}
        values = sorted({*self.values, *other.values}) if self.values and other.values else []
        return self.model_copy(update=wider | {"values": values})


class RobotSpec(BaseModel):
    model_config = STRICT

    columns: list[ActionColumn]
    rotations: list[Rotation] = []
    """Those that flip sign. One that never does is as good as three or four positions."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for each in self.columns:
            require(each.low is None or each.high is None or each.low <= each.high, f"{each.name}: low is above high.")
            require(not each.wrap or each.wrap.period > 0, f"{each.name}: the period of its wrap must be positive.")
        require(
            all(0 <= r.start <= len(self.columns) - len(r.columns) for r in self.rotations), "A rotation is cut off."
        )
        return self

    @classmethod
    def unknown(cls, width: int) -> Self:
        return cls(columns=[ActionColumn(name=f"action[{n}]") for n in range(width)])

    def of_kind(self, *kinds: Kind) -> list[int]:
        return [number for number, column in enumerate(self.columns) if column.kind in kinds]

    def declare_rotation(self, first: ActionColumn, is_quaternion: bool) -> None:
        start = next(number for number, each in enumerate(self.columns) if each is first)
        rotation = Rotation(start, "quaternion_xyzw" if is_quaternion else "axis_angle")
        self.rotations = [each for each in self.rotations if each.start != start] + [rotation]
        for column in self.columns[start : rotation.columns.stop]:
            column.kind, column.values, column.wrap = "rotation", [], None
            column.low = column.high = column.max_step = column.max_lead = column.tolerance = None

    def with_limits(self, episodes: Sequence[np.ndarray]) -> Self:
        """From each episode's actions (N,A)."""
        columns = []
        for number, column in enumerate(self.columns):
            series = [each[:, number] for each in episodes]
            values = np.concatenate(series)
            paths = [np.unwrap(each, period=column.wrap.period) for each in series] if column.wrap else series
            step = max(np.abs(np.diff(path)).max(initial=0) for path in paths)
            column = column.model_copy(update={"values": levels_of(values) if column.values else []})
            columns.append(column.with_limits(float(values.min()), float(values.max()), float(step)))
        return self.model_copy(update={"columns": columns})

    def covering(self, other: Self) -> Self:
        columns = [ours.covering(theirs) for ours, theirs in zip(self.columns, other.columns, strict=True)]
        return self.model_copy(update={"columns": columns})

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Each key is a column's name or number, a dot and a field, as in `gripper.pos.kind`."""
        columns, names = [each.model_dump() for each in self.columns], [each.name for each in self.columns]
        numbers = {str(number): number for number in range(len(names))} | {name: n for n, name in enumerate(names)}
        for key, value in sorted(settings.items(), key=lambda item: not item[0].endswith(".kind")):
            name, _, field = key.rpartition(".")
            require(name in numbers, f"robot.{key} must be robot.COLUMN.FIELD. {suggest(name, numbers)}")
            if field == "kind" and value not in ("discrete", "gripper"):
                columns[numbers[name]]["values"] = []
            columns[numbers[name]][field] = value
        checked = [validate(ActionColumn, each, f"robot.{each['name']}") for each in columns]
        return validate(type(self), {"columns": checked, "rotations": self.rotations})

    def describe(self) -> list[str]:
        """A line for each kind."""
        by_kind = defaultdict(list)
        for column in self.columns:
            by_kind[column.kind].append(column.name + (" -> {}[{}]".format(*column.state) if column.state else ""))
        return [f"{KINDS[kind]} ({len(names)}): {listed(names)}" for kind, names in by_kind.items()]


def levels_of(values: np.ndarray) -> list[float]:
    """The two values of a switch, or the few integers of a discrete action. Empty for any other column."""
    levels = np.unique(values)
    are_integers = len(levels) <= MAX_LEVELS and (levels == levels.round()).all()
    is_discrete = len(levels) == 2 or (are_integers and len(levels) > 2)
    return levels.tolist() if is_discrete and len(values) >= 4 * len(levels) else []
