"""The waits at the start and the end of an episode. Pauses in between are part of the task."""

from collections.abc import Sequence

import numpy as np

from diffpolicy.data.profile import Profile, Trajectory, read_trajectory
from diffpolicy.data.rotations import unwrapped
from diffpolicy.data.source import EpisodeSource

# A wait lasts while the robot is within a share of the furthest that it goes, and some seconds of it are kept.
OPENING = 0.05, 0.1  # so that a policy at rest gets going
CLOSING = 0.02, 0.5  # enough for the last small correction, and to learn to stop
UNDER_WAY = 0.5  # of an episode's mean speed
HOME = 0.3  # an episode that ends this near its start keeps no closing wait, or the policy would never leave


def active_spans(
    source: EpisodeSource, profile: Profile, action_keys: Sequence[str], episodes: Sequence[int]
) -> list[range]:
    """Each episode's frames, less its opening and closing waits."""
    wraps = profile.state_wraps, [column.wrap for column in profile.actions]
    weights, spans = _weights([_path(each, profile) for each in profile.trajectories]), []
    for episode in episodes:
        trajectory = read_trajectory(source, profile.keys(), action_keys, episode)
        path = np.nan_to_num(_path(Trajectory(*map(unwrapped, trajectory, wraps)), profile))
        out, back = (np.sqrt((way - way[0]) ** 2 @ weights) for way in (path, path[::-1]))
        closing = OPENING if out[-1] < HOME * out.max() else CLOSING
        start = 0 if _sets_off_at_once(out) else _wait(out, profile.fps, *OPENING)
        end = _wait(back, profile.fps, *closing)
        spans.append(range(start, len(path) - end) or range(len(path)))
    return spans


def _path(trajectory: Trajectory, profile: Profile) -> np.ndarray:
    """Where the robot is told to be. A steady velocity is no wait, so an increment counts by what it drives."""
    path = trajectory.actions.copy()
    for number, column in enumerate(profile.actions):
        if column.kind == "rotation":
            path[:, number] = np.abs(path[:, number])
        elif column.kind == "increment":
            path[:, number] = trajectory.states[:, column.state]
    return path


def _weights(paths: Sequence[np.ndarray]) -> np.ndarray:
    """A column counts by the share of its variance that is travel, less jitter, so a parked arm counts little."""
    every = np.concatenate(paths)
    variance = np.where(np.ptp(every, axis=0) > 0, every.var(0), np.inf)
    travel = np.mean([path.var(0) for path in paths], axis=0)
    jitter = np.concatenate([np.diff(path, axis=0, prepend=path[:1]) for path in paths]).var(0)
    return (travel - 10 * jitter).clip(0.01 * travel) / variance**2


def _sets_off_at_once(distance: np.ndarray) -> bool:
    """Then the first frames are no wait, but the only ones that show where a rollout starts."""
    near = OPENING[0] * distance.max()
    return bool(np.argmax(distance > near) * UNDER_WAY * np.abs(np.diff(distance, prepend=0)).mean() < near)


def _wait(distance: np.ndarray, fps: float, share: float, kept_seconds: float) -> int:
    return max(0, int(np.argmax(distance > share * distance.max())) - round(kept_seconds * fps))
