"""Tells a black, frozen or stalling camera from a still scene, by what the robot does meanwhile.

A `path` is (frames, columns): the robot's state in one episode, with each column divided by its range.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_high
from typing import Literal, NamedTuple

import numpy as np

from diffpolicy.inspection.footage import CODEC_NOISE, Footage, Hold
from diffpolicy.inspection.vector_stats import runs

ABRUPT_CHANGE = 3 * CODEC_NOISE
FULL_PACE, PACE_HOLDS = 0.6, 8  # a change of this share of the largest among so many next to it is no fade
MIN_SPEED = 0.05  # of a column's range in a second
MIN_TRAVEL = 0.1  # of a column's range, during a freeze
IN_VIEW = 0.8  # a column is in view if the image changes for this much as large a share of its travel as for any
STALL_SECONDS, MIN_STALLED_SECONDS = 0.2, 0.5  # of one stall, and of an episode's together
MIN_JUDGED = 0.2  # of an episode's frames, to tell a rate from
SLOW_RATE = 2 / 3  # of the camera's usual rate


class CameraFault(NamedTuple):
    episode: int
    kind: Literal["black", "frozen", "stalling"]
    spans: list[range]
    is_serious: bool
    """Whether it spoils the episode, as a few dark frames at the start do not."""

    @property
    def frames(self) -> int:
        return sum(map(len, self.spans))


@dataclass(frozen=True)
class Camera:
    faults: list[CameraFault]
    rate: float | None
    """The share of the frames that are new while the scene moves, in the median episode."""


def judge_camera(footage: Mapping[int, Footage], path_of: Callable[[int], np.ndarray], second: int) -> Camera:
    """`footage` and `path_of` go by episode. `second` is in frames."""
    in_view = _columns_in_view(footage, path_of, second)
    faults, rates, stalls = [], {}, {}
    for episode, (holds, black) in footage.items():
        path = path_of(episode)[:, in_view]
        moving = (np.abs(np.diff(path, axis=0)) > MIN_SPEED / second).any(axis=1)
        if black.any():
            faults.append(CameraFault(episode, "black", runs(black), black.sum() >= min(second, len(black) / 2)))
        frozen = [hold for hold in _freezes(holds, path, moving, second) if not black[hold.start]]
        if frozen:
            faults.append(CameraFault(episode, "frozen", [range(hold.start, hold.stop) for hold in frozen], True))
        judged = [hold for hold in _while_moving(holds, moving) if hold.frames < second and not black[hold.start]]
        stalls[episode] = [range(hold.start + 1, hold.stop) for hold in judged if hold.frames > 1]
        if (frames := sum(hold.frames for hold in judged)) >= max(second, MIN_JUDGED * len(black)):
            rates[episode] = len(judged) / frames

    usual = median_high(rates.values()) if rates else None
    for episode, repeats in stalls.items():
        long = [span for span in repeats if len(span) >= max(2, STALL_SECONDS * second)]
        if usual and rates.get(episode, usual) < SLOW_RATE * usual:
            faults.append(CameraFault(episode, "stalling", repeats, True))
        elif sum(len(span) + 1 for span in long) >= MIN_STALLED_SECONDS * second:
            faults.append(CameraFault(episode, "stalling", long, False))
    return Camera(faults, usual)


def _columns_in_view(footage: Mapping[int, Footage], path_of: Callable[[int], np.ndarray], second: int) -> np.ndarray:
    """A camera on a parked arm's wrist is not frozen because the other arm moves."""
    travel, shown = np.zeros(()), np.zeros(())
    for episode, (holds, _) in footage.items():
        steps = np.abs(np.diff(path_of(episode), axis=0))
        is_live = np.repeat([hold.frames < second for hold in holds], [hold.frames for hold in holds])
        travel, shown = travel + steps.sum(axis=0), shown + steps[is_live[1:]].sum(axis=0)
    shares = shown / np.where(travel > 0, travel, np.inf)
    return np.asarray(shares >= IN_VIEW * shares.max(initial=0))


def _freezes(holds: Sequence[Hold], path: np.ndarray, moving: np.ndarray, second: int) -> Iterator[Hold]:
    """An arm that enters or leaves the view fades in or out. A freeze ends, or else begins, at full pace."""
    shortest = min(second, len(path))
    for n, hold in enumerate(holds):
        if hold.frames < shortest or moving[hold.start : hold.stop - 1].sum() < shortest / 2:
            continue
        edge = holds[n + 1 : n + 1 + PACE_HOLDS] or holds[-PACE_HOLDS:][::-1]
        pace = max(each.mean_change for each in edge)
        is_abrupt = edge[0].largest_change > ABRUPT_CHANGE and edge[0].mean_change > FULL_PACE * pace
        travel = np.ptp(path[hold.start : hold.stop], axis=0).max()
        if travel > MIN_TRAVEL and (is_abrupt or hold.frames > len(path) / 2):
            yield hold


def _while_moving(holds: Sequence[Hold], moving: np.ndarray) -> Iterator[Hold]:
    """The holds between two abrupt changes during which the robot moves: only there is a repeat the camera's fault."""
    for hold, following in pairwise(holds):
        steps = moving[hold.start : max(hold.stop - 1, hold.start + 1)]
        if min(hold.largest_change, following.largest_change) > ABRUPT_CHANGE and steps.mean() > 0.5:
            yield hold
