"""Plays slow chunks faster. Axes: B batch, K future steps, A action.

Where demonstrations pass in opposite directions, a policy can hesitate between them for ever: each chunk ends before
it has got anywhere. Going further along the plan commits the robot to one of them.
"""

import torch
from torch import Tensor, nn

from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.errors import require

MAX_RATE = 2


def speed(chunk: Tensor) -> Tensor:
    """(B,): the furthest that a chunk gets from its first action, divided by its steps."""
    return (chunk - chunk[:, :1]).square().sum(-1).amax(1).sqrt() / (chunk.shape[1] - 1)


class SpeedUp(nn.Module):
    min_speed: Tensor

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        require(
            len(spec.policy.min_speed) == spec.action_dim,
            f"policy.min_speed needs {spec.action_dim} speeds, one for each action column, or [].",
        )
        self.steps = spec.policy.n_action_steps
        self.register_buffer("min_speed", torch.tensor(spec.policy.min_speed), persistent=False)

    def forward(self, chunk: Tensor, committed: int = 0) -> Tensor:
        """Resamples the steps that are executed after the `committed` ones. The rest follow at their own pace."""
        plan = chunk[:, committed:]
        length = plan.shape[1]
        if min(length, self.steps) < 2:
            return chunk
        rate = 1 / speed(plan[:, : self.steps] / self.min_speed).clamp(1 / MAX_RATE, 1.0)
        places = torch.arange(length, dtype=chunk.dtype, device=chunk.device)
        times = (places + (rate[:, None] - 1) * (places + 1).clamp(max=self.steps)).clamp(max=length - 1)
        interpolation = (1 - (times[..., None] - places).abs()).clamp(min=0)
        return torch.cat([chunk[:, :committed], (interpolation[..., None] * plan[:, None]).sum(2)], dim=1)
