"""An exponential moving average of a policy's weights."""

from copy import deepcopy

import torch

from diffpolicy.policy import Policy


class Ema:
    def __init__(self, live: Policy, power: float, max_decay: float) -> None:
        self.policy = deepcopy(live).eval().requires_grad_(False)
        self.power, self.max_decay = power, max_decay
        self._parameters = list(self.policy.parameters()), list(live.parameters())
        self._buffers = list(self.policy.buffers()), list(live.buffers())

    def decay(self, step: int) -> float:
        """After `step`, counted from 1. A function of the step alone, so a resume cannot restart the warm-up."""
        return min(self.max_decay, 1 - max(1, step - 1) ** -self.power)

    @torch.no_grad()
    def update(self, step: int) -> None:
        averaged, live = self._parameters
        torch._foreach_lerp_(list(averaged), list(live), 1 - self.decay(step))
        torch._foreach_copy_(*self._buffers)  # BatchNorm's statistics are running averages already
