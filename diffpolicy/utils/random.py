"""Seeded generators. They are on the CPU, so that a seed gives the same draws on every device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffpolicy.utils.transfers import upload

CPU = torch.device("cpu")


def new_generator(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if seed is None else int(seed))


@dataclass(frozen=True)
class BatchRandom:
    """Draws for a whole batch and returns `rows`, so that a sample gets the same draws in any micro-batch."""

    generator: torch.Generator
    batch_size: int
    rows: slice
    device: torch.device = CPU

    def rand(self, *shape: int) -> Tensor:
        return upload(torch.rand(self.batch_size, *shape, generator=self.generator)[self.rows], self.device)

    def randint(self, high: int) -> Tensor:
        return upload(torch.randint(high, (self.batch_size,), generator=self.generator)[self.rows], self.device)
