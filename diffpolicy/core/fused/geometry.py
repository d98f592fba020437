"""Which input step each tap of a convolution reads for each output step."""

from functools import cache
from typing import NamedTuple

import torch

from diffpolicy.core.modes import PaddingMode, source_indices

Links = tuple[tuple[int, int], ...]
"""One tap's (input step, output step) pairs. A read of zero padding has none."""


class Geometry(NamedTuple):
    kernel_size: int
    stride: int
    before: int
    after: int
    """Padding; or for a transposed convolution, steps cut from the output."""
    mode: PaddingMode
    transposed: bool

    def output_length(self, length: int) -> int:
        if self.transposed:
            return (length - 1) * self.stride + self.kernel_size - self.before - self.after
        return (length + self.before + self.after - self.kernel_size) // self.stride + 1


@cache
def links_by_tap(geometry: Geometry, length: int) -> tuple[Links, ...]:
    outputs = geometry.output_length(length)
    coarse, fine = (length, outputs) if geometry.transposed else (outputs, length)
    taps = []
    for tap in range(geometry.kernel_size):
        reached = [step * geometry.stride + tap - geometry.before for step in range(coarse)]
        if geometry.mode != "constant":
            reached = source_indices(torch.tensor(reached, device="cpu"), fine, geometry.mode).tolist()
        pairs = [(position, step) for step, position in enumerate(reached) if 0 <= position < fine]
        taps.append(tuple((b, a) if geometry.transposed else (a, b) for a, b in pairs))
    return tuple(taps)
