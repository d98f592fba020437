"""Keeps actions near their demonstrated range and speed. Axes: B batch, K future steps, A action."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from diffpolicy.policy.action_space import max_steps, unbounded_ranges
from diffpolicy.policy.spec import PolicySpec

MARGIN = 0.05  # of a column's range, on either side


class Bounds(nn.Module):
    low: Tensor
    high: Tensor
    max_step: Tensor

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        assert spec.action_columns
        low, high = np.array(spec.action_columns.low), np.array(spec.action_columns.high)
        margin = MARGIN * (high - low)
        margin[unbounded_ranges(spec)] = math.inf
        for name, values in {"low": low - margin, "high": high + margin, "max_step": max_steps(spec)}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, chunk: Tensor, last: Tensor) -> Tensor:
        """`chunk` (B,K,A) follows the command `last` (B,A), which is NaN if unknown.

        From a command outside the range, it moves into the range no faster than anywhere else.
        """
        # An infinity is a fault for the agents to refuse, not a wish to go to the edge.
        chunk = chunk.clamp(self.low, self.high).where(chunk.isfinite(), torch.nan)
        if not chunk.shape[1]:  # all of it was committed
            return chunk
        actions = [last.where(~last.isnan(), chunk[:, 0])]
        if chunk.is_cpu and not torch.compiler.is_compiling():  # elsewhere, asking costs more than the loop
            steps = chunk.diff(dim=1, prepend=actions[0][:, None])
            if (steps.abs() <= self.max_step).all():
                return chunk
        for action in chunk.unbind(1):
            actions.append(action.clamp(actions[-1] - self.max_step, actions[-1] + self.max_step))
        return torch.stack(actions[1:], dim=1)
