"""Finds where demonstrations wait, and the cues that they respond to. Axes: N frames, V views, C colours, H, W.

A cue, such as a door opening or a contact, cannot be foreseen. A policy that learnt the response as part of an earlier
chunk would make it without the cue. And while nothing that it observes changes, a policy cannot tell one frame of a
wait from the next, and would learn to wait for ever; so only the last of those frames are kept.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from diffpolicy.data.noise import drifting_columns
from diffpolicy.data.profile import Profile
from diffpolicy.robot.detection import Trajectory

MIN_WAIT, SETTLING, REACTION = 4, 2, 4  # in waypoints
KEPT_AT_START, KEPT_IN_BETWEEN, KEPT_AT_END = 1, 4, 5  # likewise: enough to set off, to pause and to stop
STILL, VISIBLE, CUE = 0.02, 0.05, 0.25  # changes, as shares of a column's range
VISIBLE_LEVELS, CUE_LEVELS = 25, 60  # of a pixel of a small copy of the frame
MARGIN, MAX_BUSY_SHARE = 3, 0.4  # pixels of that copy, round whatever keeps changing; of the view
JITTERS = 5
OVER_TWO = 2.001  # with commands in whole ticks, exactly 2 would leave ties for rounding to decide
TURN, STEADY = 0.5, 0.5  # changes of velocity: a share of a column's top speed, and a share of that
MIN_CUED_SHARE = 0.25  # of the episodes. A rarer change is a passer-by
MIN_RESTING_SHARE, RESTING = 0.75, 0.15  # of the episodes, or they only happen to be slow; of an episode's mean speed
HOME = 0.3  # an episode that ends this near its start keeps no closing wait, or the policy would never leave

Pixels = Callable[[int, np.ndarray], np.ndarray]
"""An episode's position in the list, and frame numbers -> (N,V,C,H,W): what the cameras show, from 0 to 255."""


class Waits(NamedTuple):
    is_kept: np.ndarray
    """(N,): whether to learn from the window that starts at each frame."""
    cues: list[int]
    """The frames at which a cue shows. Earlier windows must not learn the actions that follow one."""
    ends_at_rest: bool
    """If so, the robot should stay there. A recording that is cut off in mid-motion does not mean "stop here"."""


def find_waits(profile: Profile, trajectories: Sequence[Trajectory], pixels: Pixels | None = None) -> list[Waits]:
    finder = _Finder(profile, pixels)
    found = [finder.waits(number, profile.unwrapped(each)) for number, each in enumerate(trajectories)]
    has_cues = np.mean([bool(each.cues) for each in found]) >= MIN_CUED_SHARE
    stops = np.mean([each.ends_at_rest for each in found]) >= MIN_RESTING_SHARE
    return [Waits(each.is_kept, each.cues * bool(has_cues), bool(stops and each.ends_at_rest)) for each in found]


class _Finder:
    def __init__(self, profile: Profile, pixels: Pixels | None) -> None:
        self._profile, self._stride = profile, profile.stride
        self._pictures: Pixels = pixels or (lambda episode, frames: _blank(len(frames)))
        commands = [self._commands(each) for each in profile.trajectories]
        states = [each.states for each in profile.trajectories]
        self._ranges, self._still = np.ptp(np.concatenate(commands), axis=0), _threshold(commands, STILL)
        self._still = np.maximum(self._still, self._wander(commands))
        self._visible, self._cue = _threshold(states, VISIBLE), _threshold(states, CUE)
        self._visible[[profile.state_columns.index(place) for place in drifting_columns(profile)]] = np.inf
        is_scene = np.isin(range(len(self._cue)), profile.undriven()) & np.isfinite(self._visible)
        self._cue[~is_scene] = np.inf
        robot, starts = profile.robot, np.median([each[0] for each in commands], axis=0)
        self._zero = np.array([each.offset * (each.kind == "increment") for each in robot.columns])
        # With nothing but a range sensor, say, a steady command of no clear kind may be a drive. In frames, that shows.
        may_drive = bool(profile.state_columns) and not robot.of_kind("position", "increment", "velocity")
        unclear = robot.of_kind("unknown", "discrete", "gripper") if may_drive else robot.of_kind("unknown")
        unclear = [n for n in unclear if may_drive or abs(starts[n]) <= self._still[n]]
        self._velocities = robot.of_kind("increment", "velocity") + unclear
        speeds = np.concatenate([np.abs(each[self._stride :] - each[: -self._stride]) for each in commands])
        self._turn = np.maximum(TURN * speeds.max(0, initial=0), 2 * _threshold(commands, 0)).clip(
            min=np.finfo(float).tiny
        )

    def _wander(self, episodes: Sequence[np.ndarray]) -> np.ndarray:
        """How far each command strays while most rest. A joint that is hardly used does so over much of its range."""
        steps = MIN_WAIT * self._stride
        blocks = np.concatenate([x[: len(x) // steps * steps].reshape(-1, steps, x.shape[1]) for x in episodes])
        moves = np.ptp(blocks, axis=1)
        resting = moves[(moves <= self._still).mean(1) > 2 / 3]
        return OVER_TWO * np.quantile(resting, 0.8, axis=0) if len(resting) else np.zeros_like(self._still)

    def waits(self, episode: int, trajectory: Trajectory) -> Waits:
        commands, stride = self._commands(trajectory), self._stride
        is_kept, cues = np.ones(len(commands), bool), self._reactions(trajectory.states, commands)
        for start, stop in self._still_spans(commands):
            if not self._is_at_rest(commands[start:stop]):
                continue
            if stop == len(commands):
                if start:
                    kept = KEPT_AT_END * stride * (not self._ends_at_home(commands))
                    is_kept[self._arrival(episode, trajectory, start) + kept :] = False
                continue
            frames = np.arange(start, stop + 1)  # the last is the observation that the robot sets off from
            states, pictures = trajectory.states[frames], self._pictures(episode, frames)
            settled = min(SETTLING * stride, len(frames) - 1)
            changed = (np.abs(states[settled:] - states[settled]) > self._cue).any(1)
            views = [each for view in pictures[settled:].swapaxes(0, 1) for each in (view, _without_flicker(view))]
            changes = [int(changed.argmax()), *(_cue_in_view(each, SETTLING * stride) for each in views)]
            if late := [each for each in changes if each >= SETTLING * stride]:  # earlier is the robot's own doing
                cues.append(start + settled + min(late))
            kept = (KEPT_IN_BETWEEN if start else KEPT_AT_START) * stride
            is_kept[frames[: -kept - 1]] = self._unlike_the_last(states, pictures)[: -kept - 1]
        return Waits(is_kept, sorted(set(cues)), self._ends_at_rest(commands))

    def _ends_at_rest(self, commands: np.ndarray) -> bool:
        stride = self._stride
        speeds = (np.abs(commands[stride:] - commands[:-stride]) / np.where(self._ranges > 0, self._ranges, 1)).sum(1)
        return len(speeds) > 0 and speeds[-1] < RESTING * speeds.mean() and self._is_at_rest(commands[-stride:])

    def _arrival(self, episode: int, trajectory: Trajectory, start: int) -> int:
        """A robot may still be on its way long after `start`, when its last set-point was sent."""
        states = trajectory.states[start:]
        pictures = _blank(len(states)) if states.size else self._pictures(episode, start + np.arange(len(states)))
        return start + int(np.flatnonzero(self._unlike_the_last(states, pictures)).max(initial=-1)) + 1

    def _reactions(self, states: np.ndarray, commands: np.ndarray) -> list[int]:
        """Cues in mid-motion: a quiet sensor jumps, and the commands, which were steady, change course."""
        stride, cues = self._stride, [-len(states)]
        quiet, reaction = MIN_WAIT * stride, REACTION * stride
        has_jumped = np.abs(states[stride:] - states[:-stride]) > self._cue
        for frame in (np.flatnonzero(has_jumped.any(1)) + stride).tolist():
            before = frame - stride
            if not max(stride, cues[-1]) + quiet < before < len(states) - reaction - stride:
                continue
            was_quiet = states[before - quiet : before].std(0) < self._cue / 3
            velocities = np.diff(commands[before - 1 - quiet - stride : frame + reaction : stride], axis=0)
            turns = np.abs(velocities - velocities[MIN_WAIT]) / self._turn
            # After any change of the commands, such as a gripper's, the jump is the robot's own doing.
            is_reaction = turns[:MIN_WAIT].max() < STEADY and turns[MIN_WAIT:].max() > 1
            if is_reaction and (was_quiet & has_jumped[before]).any():
                cues.append(frame)
        return cues[1:]

    def _commands(self, trajectory: Trajectory) -> np.ndarray:
        """A rotation's sign means nothing."""
        commands, rotations = np.nan_to_num(trajectory.actions), self._profile.robot.of_kind("rotation")
        commands[:, rotations] = np.abs(commands[:, rotations])
        return commands

    def _still_spans(self, commands: np.ndarray) -> Iterator[tuple[int, int]]:
        """Each stops at the first frame whose command has begun to change, however slowly."""
        least, stop = MIN_WAIT * self._stride, 0
        for start in np.flatnonzero((np.abs(commands[least:] - commands[:-least]) <= self._still).all(1)).tolist():
            if start < stop:
                continue
            has_moved = (np.abs(commands[start:] - commands[start]) > self._still).any(1)
            stop = start + int(has_moved.argmax()) if has_moved.any() else len(commands)
            end = stop if stop == len(commands) else start + self._onset(commands[start : stop + 1])
            if end - start >= least:
                yield start, end

    def _onset(self, commands: np.ndarray) -> int:
        """The frame at which the move that the last frame shows began."""
        offsets = (commands - np.median(commands, axis=0)) / self._still.clip(min=np.finfo(float).tiny)
        leaving = np.abs(offsets[-1]) >= np.abs(offsets[-1]).max() / OVER_TWO
        is_back = offsets[:, leaving] * np.sign(offsets[-1, leaving]) <= 0.01
        return len(commands) - int(is_back[::-1].argmax(0).max())

    def _is_at_rest(self, commands: np.ndarray) -> bool:
        """A steady velocity is no wait, however noisy: the noise averages out, and the motion does not."""
        slow = np.maximum(2 * STILL * self._ranges, self._still / len(commands) ** 0.5)
        return bool((np.abs(commands.mean(0) - self._zero) <= slow)[self._velocities].all())

    def _ends_at_home(self, commands: np.ndarray) -> bool:
        joints = self._profile.robot.of_kind("position", "unknown")
        distances = np.linalg.norm((commands - commands[0])[:, joints] / self._ranges[joints], axis=1)
        return bool(distances[-1] < HOME * distances.max())

    def _unlike_the_last(self, states: np.ndarray, pictures: np.ndarray) -> np.ndarray:
        """(N,): whether a policy could tell each frame from the last."""
        in_states, in_pictures = (np.abs(each - each[-1]) for each in (states, pictures))
        return (in_states > self._visible).any(1) | (in_pictures > VISIBLE_LEVELS).any((1, 2, 3, 4))


def _blank(frames: int) -> np.ndarray:
    return np.zeros((frames, 1, 1, 1, 1))


def _cue_in_view(pixels_NCHW: np.ndarray, steps: int) -> int:
    """The first frame with a large change in a part of the view that has been at rest for `steps`, or else 0.

    While much of it changes, the robot is still settling or creeping, which moves all that a wrist camera sees.
    """
    starts = range(0, len(pixels_NCHW) - steps, math.ceil(steps / 2))
    busy = [_widened(_changes(pixels_NCHW[start : start + steps + 1]).max(0) > VISIBLE_LEVELS) for start in starts]
    calm = [number for number, each in enumerate(busy) if each.mean() <= MAX_BUSY_SHARE]
    # The calmest moment too, for a cue that shows where the robot was moving at first.
    for number in sorted({calm[0], min(calm, key=lambda n: busy[n].sum())}) if calm else ():
        is_busy = busy[number]
        for frame, change in enumerate(_changes(pixels_NCHW[starts[number] :]), starts[number]):
            is_busy = is_busy | _widened(is_busy & (change > VISIBLE_LEVELS))  # what was moving goes on its way
            if (change[~is_busy] > CUE_LEVELS).any():
                return frame
    return 0


def _changes(pixels_NCHW: np.ndarray) -> np.ndarray:
    """(N,H,W), since the first frame."""
    return np.abs(pixels_NCHW - pixels_NCHW[0]).max(1)


def _widened(mask_HW: np.ndarray) -> np.ndarray:
    down, across = (np.tri(side, k=MARGIN) - np.tri(side, k=-MARGIN - 1) for side in mask_HW.shape)
    return down @ mask_HW @ across > 0


def _without_flicker(pixels_NCHW: np.ndarray) -> np.ndarray:
    brightness = pixels_NCHW.mean((1, 2, 3), keepdims=True).clip(min=1)
    return pixels_NCHW * (brightness.mean() / brightness)


def _threshold(episodes: Sequence[np.ndarray], share: float) -> np.ndarray:
    """For each column: a share of its range, but above its jitter. A flag's own steps do not count as jitter."""
    bends = np.concatenate([np.abs(np.diff(each, 2, axis=0)) for each in episodes])
    jitter = bends.mean(0) / 2 if len(bends) else 0  # of white noise, its standard deviation
    return np.maximum(share * np.ptp(np.concatenate(episodes), axis=0), JITTERS * jitter)
