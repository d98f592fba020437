"""Works out the last command that a robot was sent, where its client does not say. Axes: N steps, A action.

openpi's clients run as many actions of each reply as they like, and start a new episode without a word. A chunk that
went on from the end of the last reply would then start with a leap.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from diffpolicy_client.robot import Robot

LOST = 0.1  # of their range: joints that are on average this far from all of a reply have not been following it
NOISE = 0.01  # likewise: how far they stray from the commands that they do follow
CLEARLY = 2  # times nearer to the joints, for part of a reply to be believed rather than all of it


class SilentClient:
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
