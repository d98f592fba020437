"""How the demonstrations lie beside each other, which says how precise a plan can be and what it must know."""

from collections.abc import Sequence

import numpy as np
import torch

from diffpolicy.data.profile import Profile

MAX_QUERIES = 500
SPARSE = 0.2
AHEAD_WAYPOINTS, MOVING = 4, 0.5  # the latter, of the mean speed


def spacing_of(profile: Profile) -> float:
    """The mean distance from a frame to the nearest one of another episode, in the driven columns' deviations."""
    driven = [n for n in profile.driven("position", "increment").values() if profile.state_spreads[n]]
    paths = [each.states[:, driven] for each in profile.trajectories]
    if not driven or len(paths) < 2:
        return SPARSE
    return float(_nearest(paths)[1].mean()) / len(driven) ** 0.5


def reversal_share(profile: Profile) -> float:
    """Of the frames in motion, the share at which the nearest state of another episode is going the other way."""
    ahead, spreads = AHEAD_WAYPOINTS * profile.stride, np.concatenate([x.actions for x in profile.trajectories]).std(0)
    paths = [each for each in profile.trajectories if len(each.actions) > ahead]
    joints, varying = profile.robot.of_kind("position", "unknown"), np.flatnonzero(profile.state_spreads)
    if not joints or not len(varying) or len(paths) < 2:
        return 1.0
    moves = np.concatenate([(x.actions[ahead:] - x.actions[:-ahead])[:, joints] for x in paths]) / spreads[joints]
    queries, _, neighbours = _nearest([each.states[:-ahead, varying] for each in paths])
    speeds = np.linalg.norm(moves, axis=1)
    are_moving = np.minimum(speeds[queries], speeds[neighbours]) > MOVING * speeds.mean()
    are_opposed = (moves[queries] * moves[neighbours]).sum(1) < 0
    return float(are_opposed[are_moving].mean()) if are_moving.any() else 1.0


def _nearest(paths: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some frames' numbers; the distance from each to the nearest frame of another episode; and that one's number."""
    frames = torch.from_numpy(np.concatenate(paths))
    frames = frames / frames.std(0).clamp(min=1e-30)
    episodes = torch.arange(len(paths)).repeat_interleave(torch.tensor([len(path) for path in paths]))
    queries = torch.arange(0, len(frames), 1 + len(frames) // MAX_QUERIES)
    distances = torch.cdist(frames[queries], frames).masked_fill_(episodes[queries, None] == episodes, torch.inf)
    nearest = distances.min(dim=1)
    return queries.numpy(), nearest.values.numpy(), nearest.indices.numpy()
