"""The limit inside a policy, which holds in an export too. Axes: B batch, N future steps, A action.

It knows no earlier command. Limiting a chunk from the one before it is the controller's job.
"""

import math

import torch
from torch import Tensor, nn

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import column_of
from diffpolicy.policy.waypoints import shortest
from diffpolicy.robot import RobotSpec
from diffpolicy_client.robot import Robot


class ChunkLimits(nn.Module):
    """Keeps a chunk to the robot's range, speed and discrete values, and starts it near where the robot is."""

    low: Tensor
    high: Tensor
    max_step: Tensor
    max_lead: Tensor
    period: Tensor
    middle: Tensor

    def __init__(self, robot: RobotSpec) -> None:
        super().__init__()
        self._columns, self._wraps = robot.columns, any(each.wrap for each in robot.columns)
        self._max_holding = float(Robot(robot.model_dump()).max_holding)
        for name, unlimited in {"low": -math.inf, "high": math.inf, "max_step": math.inf, "max_lead": math.inf}.items():
            limits = [unlimited if (limit := getattr(each, name)) is None else limit for each in robot.columns]
            self.register_buffer(name, torch.tensor(limits), persistent=False)
        for number, name in enumerate(("period", "middle")):
            wraps = [each.wrap[number] if each.wrap else 0.0 for each in robot.columns]
            self.register_buffer(name, torch.tensor(wraps), persistent=False)

    def forward(self, chunk: Tensor, vectors: Observations) -> Tensor:
        """`chunk` (B,N,A) follows the observed `vectors`. A column that is out of range returns at its usual speed."""
        # An infinity is a fault for the agents to refuse, not a wish to go to the edge.
        chunk = chunk.clamp(self.low, self.high).where(chunk.isfinite(), torch.nan)
        holding = self._holding(vectors, chunk[:, 0])
        first = self._towards(chunk[:, 0], holding, self.max_lead)
        if not self._is_slow_enough(chunk, first):
            actions = [first]
            for action in chunk[:, 1:].unbind(1):
                actions.append(self._towards(action, actions[-1], self.max_step))
            chunk = torch.stack(actions, dim=1)
        return self._snapped(self.middle + shortest(chunk - self.middle, self.period) if self._wraps else chunk)

    def _holding(self, vectors: Observations, guess: Tensor) -> Tensor:
        """(B,A): the commands that would keep the robot as it is. `guess` serves where no state column says."""
        columns, read = list(guess.unbind(-1)), []
        for number, each in enumerate(self._columns):
            if each.state and each.max_lead:
                columns[number] = column_of(vectors[each.state[0]], each.state[1])[:, -1] * each.gain + each.offset
                if each.state_wrap:
                    turn, middle = each.state_wrap
                    columns[number] = columns[number] - turn * ((columns[number] - middle) / turn).round()
                read.append(columns[number].abs())
        if not read:
            return guess
        is_plausible = torch.stack(read, dim=-1).amax(-1, keepdim=True) <= self._max_holding
        return torch.stack(columns, dim=-1).where(is_plausible, guess)

    def _towards(self, target: Tensor, start: Tensor, reach: Tensor) -> Tensor:
        target = start + shortest(target - start, self.period) if self._wraps else target
        return target.clamp(start - reach, start + reach)

    def _is_slow_enough(self, chunk: Tensor, first: Tensor) -> bool:
        if not chunk.is_cpu or torch.compiler.is_compiling():  # there, asking costs more than the loop
            return False
        return torch.equal(first, chunk[:, 0]) and bool((chunk.diff(dim=1).abs() <= self.max_step).all())

    def _snapped(self, chunk: Tensor) -> Tensor:
        if not any(each.values for each in self._columns):
            return chunk
        columns = list(chunk.unbind(-1))
        for number, each in enumerate(self._columns):
            planned = columns[number]
            for below, value in zip([-math.inf, *each.values], each.values, strict=False):
                columns[number] = torch.where(planned > (below + value) / 2, value, columns[number])
        return torch.stack(columns, dim=-1)
