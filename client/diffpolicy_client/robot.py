"""What the controller does with each kind of action column. Axes: N steps, A action."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

IMMEDIATE_KINDS = ("gripper", "velocity", "discrete")
"""An earlier chunk must never hold these back."""
BRIEF_JOIN = 0.25  # of the usual one: a waypoint, by which even a gripper may be late
IMPLAUSIBLE = 10  # times the largest demonstrated command


class Robot:
    """Reads the `robot` entry of a policy's metadata. In a command, NaN stands for a column that is not known."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self.columns, self._rotations = spec["columns"], spec["rotations"]

        def limit(name: str, unlimited: float) -> np.ndarray:
            return np.array([unlimited if each[name] is None else each[name] for each in self.columns])

        self.low, self.high, self.max_step = limit("low", -np.inf), limit("high", np.inf), limit("max_step", np.inf)
        self.max_lead, self._tolerance = limit("max_lead", np.inf), limit("tolerance", 0)
        self._period, self._middle = np.array([each["wrap"] or (0, 0) for each in self.columns], float).T
        self.is_position = np.array([each["kind"] == "position" for each in self.columns])
        may_be_joint = np.array([each["kind"] == "unknown" and each["tolerance"] is not None for each in self.columns])
        self.join_shares = self.is_position + BRIEF_JOIN * may_be_joint
        """Of `join`'s steps. The columns that are joined at all are also the ones that a policy smooths."""
        self._is_immediate = np.array([each["kind"] in IMMEDIATE_KINDS for each in self.columns])
        self._discrete = {n: np.array(each["values"]) for n, each in enumerate(self.columns) if each["values"]}
        sizes = np.where(self._period > 0, self._period + abs(self._middle), np.maximum(-self.low, self.high))
        is_followed = [each["tolerance"] is not None or each["max_lead"] is not None for each in self.columns]
        self.max_holding = IMPLAUSIBLE * sizes[is_followed].max(initial=0)
        """Readings beyond this are in other units, and a command that went on from them would fling the robot."""

    def holding(self, observation: Mapping[str, np.ndarray]) -> np.ndarray:
        """(A,): the command that would keep the robot as it is, for the columns that a state column follows."""
        command = np.full(len(self.columns), np.nan)
        for number, each in enumerate(self.columns):
            if each["state"] and each["tolerance"] is not None:
                key, column = each["state"]
                command[number] = each["gain"] * float(np.ravel(observation[key])[column]) + each["offset"]
                if each["state_wrap"]:
                    turn, middle = each["state_wrap"]
                    command[number] -= turn * round((command[number] - middle) / turn)
        return command * np.nan if (np.abs(command) > self.max_holding).any() else command

    def start(self, observation: Mapping[str, np.ndarray], first: np.ndarray) -> np.ndarray:
        """What to take for the command before `first`, at an episode's start: `holding`, within its uncertainty."""
        holding = self.holding(observation)
        return holding + self.difference(first, holding).clip(-self._tolerance, self._tolerance)

    def difference(self, values: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Angles that wrap go the short way round."""
        change = values - others
        if not self._period.any():
            return change
        return change - self._period * np.round(change / np.where(self._period > 0, self._period, 1))

    def join(self, chunk: np.ndarray, last: np.ndarray, steps: int) -> np.ndarray:
        """Shift the position targets of `chunk` (N,A) to go on from `last`, and fade that shift out over `steps`.

        Whatever the plan itself does shows in the commands at once, so joining delays no reaction. A column that may be
        a joint or something else is joined only briefly.
        """
        if not steps or len(chunk) < 2:
            return chunk
        gap = self.difference(last + self.difference(chunk[1], chunk[0]), chunk[0])
        fade = (1 - np.arange(1, len(chunk) + 1)[:, None] / (steps * self.join_shares + 1)).clip(min=0)
        return chunk + fade * np.nan_to_num(gap)

    def limit(self, action: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Within its range and a step of `last`. From outside the range it returns no faster than it moves anywhere."""
        action = action.clip(self.low, self.high)
        change = self.difference(action, last)
        is_too_fast = np.abs(change) > self.max_step
        if is_too_fast.any():
            action = np.where(is_too_fast, last + change.clip(-self.max_step, self.max_step), action)
        if self._period.any():
            action = self._middle + self.difference(action, self._middle)
        for column, values in self._discrete.items():
            action[column] = values[np.abs(values - action[column]).argmin()]
        return action.astype(np.float32)

    def blend(self, old: np.ndarray, new: np.ndarray, old_share: np.ndarray) -> np.ndarray:
        """Actions (N,A) and shares (N,1). Rotations go the short way round."""
        blended = np.where(self._is_immediate, new, new + old_share * self.difference(old, new))
        for start, format in self._rotations:
            if format == "axis_angle":
                columns = slice(start, start + 3)
                quaternions = _quaternions(old[:, columns]), _quaternions(new[:, columns])
                blended[:, columns] = _axis_angles(_between(*quaternions, old_share))
            else:
                columns = slice(start, start + 4)
                blended[:, columns] = _between(old[:, columns], new[:, columns], old_share)
        return blended


def _between(old: np.ndarray, new: np.ndarray, old_share: np.ndarray) -> np.ndarray:
    """Of unit quaternions (N,4). A quaternion and its negative are the same rotation."""
    old = np.where((old * new).sum(1, keepdims=True) < 0, -old, old)
    between = new + old_share * (old - new)
    return between / np.linalg.norm(between, axis=1, keepdims=True)


def _quaternions(axis_angles: np.ndarray) -> np.ndarray:
    half = np.linalg.norm(axis_angles, axis=1, keepdims=True) / 2
    return np.hstack([axis_angles * np.sinc(half / np.pi) / 2, np.cos(half)])


def _axis_angles(xyzw: np.ndarray) -> np.ndarray:
    xyzw = np.where(xyzw[:, 3:] < 0, -xyzw, xyzw)
    half = np.arctan2(np.linalg.norm(xyzw[:, :3], axis=1, keepdims=True), xyzw[:, 3:])
    return 2 * xyzw[:, :3] / np.sinc(half / np.pi)
