"""The batch and the randomness of step k are functions of (seed, k), so a resume has nothing to restore."""

from enum import IntEnum
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


class Purpose(IntEnum):
    WEIGHTS = 0
    STATISTICS = 1
    ORDER = 2
    STEP = 3
    VALIDATION = 4
    NEIGHBOURS = 5
    FEATURES = 6


def generator_for(seed: int, purpose: Purpose, number: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(int(np.random.SeedSequence([seed, purpose, number]).generate_state(1)[0]))


def step_indices(size: int, batch_size: int, seed: int, step: int) -> Tensor:
    """The samples of `step`, counted from 0. Shuffled epochs follow each other without a gap."""
    start, stop = step * batch_size, (step + 1) * batch_size
    epochs = range(start // size, (stop - 1) // size + 1)
    return torch.cat([_order(size, seed, e)[max(0, start - e * size) : stop - e * size] for e in epochs])


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(size, generator=generator_for(seed, Purpose.ORDER, epoch))
