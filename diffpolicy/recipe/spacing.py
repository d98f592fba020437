"""How densely the demonstrations cover the robot's positions, which says how precise a plan can be."""

from typing import NamedTuple

import numpy as np
import torch

from diffpolicy.data.profile import Profile

MAX_QUERIES = 500
SPEED_STRIDE = 4  # frames, to see past sensor noise


class Spacing(NamedTuple):
    """The mean distance from a frame to the nearest one of another episode, in the columns that actions drive."""

    deviations: float
    """In standard deviations, per column."""
    steps: float
    """In steps at the robot's mean speed."""


SPARSE = Spacing(0.2, 10.0)


def spacing_of(profile: Profile) -> Spacing:
    driven = profile.driven("position", "increment")
    paths = [each.states[:, driven] for each in profile.trajectories if len(each.states) > SPEED_STRIDE]
    if not driven or len(paths) < 2:
        return SPARSE
    spread = np.concatenate(paths).std(0) * len(driven) ** 0.5
    paths = [path / spread for path in paths]
    frames = torch.from_numpy(np.concatenate(paths))
    episodes = torch.arange(len(paths)).repeat_interleave(torch.tensor([len(path) for path in paths]))
    queries = slice(None, None, 1 + len(frames) // MAX_QUERIES)
    distances = torch.cdist(frames[queries], frames).masked_fill_(episodes[queries, None] == episodes, torch.inf)
    distance = float(distances.amin(dim=1).mean())
    moves = np.concatenate([path[SPEED_STRIDE:] - path[:-SPEED_STRIDE] for path in paths])
    return Spacing(distance, distance * SPEED_STRIDE / float(np.linalg.norm(moves, axis=1).mean()))
