"""What joining two chunks must know of the actions: how fast each column may move, and which are rotations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from diffpolicy_client.limits import Limits


class ActionSpace:
    """`angles` has the column, period and middle of each that wraps; `rotations`, each first column and format."""

    def __init__(
        self,
        max_step: Sequence[float] = (np.inf,),
        angles: Sequence[tuple[int, float, float]] = (),
        rotations: Sequence[tuple[int, str]] = (),
    ) -> None:
        self.speed, self._angles, self._rotations = Limits(max_step=max_step), angles, rotations

    def blend(self, old: np.ndarray, new: np.ndarray, old_share: np.ndarray) -> np.ndarray:
        """Actions (N,A) and shares (N,1). Rotations go the short way round."""
        blended = new + old_share * (old - new)
        for column, period, middle in self._angles:
            angle = new[:, column] + old_share[:, 0] * shortest(old[:, column] - new[:, column], period)
            blended[:, column] = middle + shortest(angle - middle, period)
        for start, format in self._rotations:
            if format == "axis_angle":
                columns = slice(start, start + 3)
                quaternions = _quaternions(old[:, columns]), _quaternions(new[:, columns])
                blended[:, columns] = _axis_angles(_between(*quaternions, old_share))
            else:
                columns = slice(start, start + 4)
                blended[:, columns] = _between(old[:, columns], new[:, columns], old_share)
        return blended


def shortest(changes: np.ndarray, period: float) -> np.ndarray:
    return changes - period * np.round(changes / period)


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
