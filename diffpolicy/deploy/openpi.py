"""What openpi's clients leave unsaid, worked out from their requests. Axes: N steps, A action.

They send one observation for each chunk, run as many of its actions as they like, start a new episode without a word,
and pad their frames to a square.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from diffpolicy.core import resize
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.errors import require
from diffpolicy_client.measures import mean_motions
from diffpolicy_client.robot import Robot

LOST = 0.1  # of their range: joints that are on average this far from all of a reply have not been following it
NOISE = 0.01  # likewise: how far they stray from the commands that they do follow
CLEARLY = 2  # times nearer to the joints, for part of a reply to be believed rather than all of it
WINDOW = 100  # requests
OPENPI_SIDE = 224
BLACK = 8  # with room for a client's compression


class SilentClient:
    """Finds the last command that was sent. A chunk that went on from the last reply's end would start with a leap."""

    def __init__(self, about: Mapping[str, Any]) -> None:
        self._robot, columns = Robot(about["robot"]), about["action_columns"]
        self._ranges = np.subtract(columns["high"], columns["low"]) if columns else np.zeros(about["action_dim"])
        robot, ranges = self._robot, self._ranges
        followed = [n for n, each in enumerate(robot.columns) if each["tolerance"] is not None and ranges[n]]
        self.joints = [n for n in followed if robot.is_position[n]] or followed
        self._misfits = np.zeros(0)
        """For each number of actions that may have been run, summed over replies: a client keeps to one number."""

    def count_run(self, reply: np.ndarray, observation: Mapping[str, np.ndarray]) -> int:
        """How many actions of `reply` (N,A) would have left the joints where they are. 0 if no number would."""
        counts, errors = np.arange(1, len(reply) + 1), []
        leads = self._robot.difference(reply, self._robot.holding(observation))
        for joint in self.joints:
            # A joint smooths its commands, so take those that are on average its lag old.
            recent = counts[:, None] - np.arange(1, max(2, 2 * self._robot.columns[joint]["lag"]))
            errors.append(np.abs(leads[recent.clip(0), joint].mean(1)) / self._ranges[joint])
        misfits = NOISE + np.mean(errors, axis=0)
        if np.isnan(misfits).any() or misfits.min() > LOST:
            return 0
        self._misfits = self._misfits + misfits if len(self._misfits) == len(misfits) else misfits
        best = int(self._misfits.argmin())
        is_near_end = counts[best] >= 0.9 * counts[-1] - 1  # the lag is not known more closely
        return int(counts[-1] if is_near_end or self._misfits[-1] <= CLEARLY * self._misfits[best] else counts[best])


class SkippedSteps:
    """Notices that between requests the robot moves further on average than it ever did in a step of training."""

    def __init__(self, spec: PolicySpec) -> None:
        self._columns, self._threshold = spec.metadata["columns"], spec.thresholds.get("motion", {}).get("")
        self._vectors: dict[str, deque[np.ndarray]] = {key: deque(maxlen=WINDOW) for key in self._columns}

    def check(self, observation: Mapping[str, np.ndarray]) -> bool:
        if not (self._threshold and self._columns):
            return False
        for key, values in self._vectors.items():
            values.append(observation[key].ravel())
        episode = {key: np.array(values) for key, values in self._vectors.items()}
        means = mean_motions(episode, self._columns, most=2 * self._threshold)  # one leap may be a new episode
        return bool(len(means) and means[-1] > self._threshold)


def fitted_frames(key: str, frames: np.ndarray, shape: tuple[int, ...], size: tuple[int, int]) -> np.ndarray:
    """One frame or a history -> (..., *size, C). `shape` is (H,W,C) as recorded. Others are left to be refused."""
    channels, sizes = shape[2], (shape[:2], size, (OPENPI_SIDE, OPENPI_SIDE))
    if frames.dtype != np.uint8:
        return frames
    if not (frames.shape[-3:-1] in sizes and frames.shape[-1] == channels):
        if frames.shape[-2:] not in sizes:
            return frames
        if frames.ndim > 2 and frames.shape[-3] == channels:
            frames = np.moveaxis(frames, -3, -1)
        elif channels == 1:
            frames = frames[..., None]
        else:
            return frames
    if frames.shape[-3:-1] not in sizes[:2]:
        frames = _without_bars(key, frames, shape)
    return resize(torch.from_numpy(frames.copy()).movedim(-1, -3), size).movedim(-3, -1).numpy()


def _without_bars(key: str, frames: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Undoes the padding of openpi's `resize_with_pad`."""
    ratio = max(shape[:2]) / OPENPI_SIDE
    height, width = (max(1, int(side / ratio)) for side in shape[:2])
    top, left = (OPENPI_SIDE - height) // 2, (OPENPI_SIDE - width) // 2
    picture = frames[..., top : top + height, left : left + width, :]
    require(
        int(frames.sum()) - int(picture.sum()) <= BLACK * (frames.size - picture.size),
        f"'{key}' is {OPENPI_SIDE} x {OPENPI_SIDE} without black bars, so it has been cropped or stretched. "
        f"Pad it as openpi's resize_with_pad does, or send it as it was recorded: {shape}.",
    )
    return picture
