"""From the network's plan to the commands that a robot gets. Axes: B batch, H horizon, A action."""

from typing import Any

import torch
from torch import Tensor

from diffpolicy.policy.preprocessor import EncodedObs


def postprocess(policy: Any, plan: Tensor, encoded: EncodedObs, committed: Tensor | None) -> Tensor:
    """`plan` (B,H,A), in the dataset's units, with whichever of continuity, speed-up and bounds the policy has."""
    chunk, previous = plan[:, policy.first_action :], encoded.previous_actions
    if previous is None:
        previous = torch.full_like(plan[:, : policy.n_obs_steps], torch.nan)
    if policy.continuity:
        chunk = policy.continuity(plan[:, policy.first_action - 1 :], previous, encoded.stages[0], committed)
    if policy.speed_up:
        chunk = policy.speed_up(chunk, 0 if committed is None else committed.shape[1])
    if not policy.bounds:
        return chunk
    if committed is None:
        return policy.bounds(chunk, previous[:, -1])
    return torch.cat([committed, policy.bounds(chunk[:, committed.shape[1] :], committed[:, -1])], dim=1)
