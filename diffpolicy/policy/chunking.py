"""Chunks for controllers' requests. Axes: B batch, H horizon, A action, W a sample's columns.

Real-time chunking (Black, Galliker and Levine, 2025) samples a chunk that continues the actions already committed.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from diffpolicy.core import pad_axes
from diffpolicy.data.windows import Observations
from diffpolicy.policy.spec import PolicySpec
from diffpolicy_client.controller import ChunkRequest
from diffpolicy_client.robot import IMMEDIATE_KINDS

BEGUN = 0.05  # of a gripper's range


def stacked(histories: Sequence[Sequence[Mapping[str, np.ndarray]]], spec: PolicySpec) -> Observations:
    """Controllers' histories -> (B,T,...), of the steps that the network sees."""
    seen = [history[:: spec.policy.waypoint_stride] for history in histories]
    return {key: torch.from_numpy(np.array([[step[key] for step in row] for row in seen])) for key in seen[0][0]}


def commitments(requests: Sequence[ChunkRequest], spec: PolicySpec, sample_dim: int) -> tuple[Tensor, Tensor]:
    """The committed actions at their waypoints (B,H,A), and how much each counts (B,H,W)."""
    settings, actions, weights = spec.policy, [], []
    for request in requests:
        committed = np.zeros((1, spec.action_dim)) if request.committed is None else request.committed
        mask = torch.zeros(1) if request.committed is None else soft_mask(len(committed), request.latency)
        waypoints = torch.tensor(committed[:: settings.waypoint_stride], dtype=torch.float32)
        around = {0: (settings.first_action, settings.horizon - settings.first_action - len(waypoints))}
        actions.append(pad_axes(waypoints, around, mode="replicate"))
        weights.append(pad_axes(mask[:: settings.waypoint_stride, None], around))
    # Beyond what will have run, the old chunk only guides, and must not hold a gripper or a velocity back.
    kinds, mask = [each.kind for each in spec.sample_columns], torch.stack(weights)
    is_immediate = torch.tensor([kind in IMMEDIATE_KINDS for kind in kinds])
    mask = torch.where(is_immediate, mask.floor(), mask)
    for row, request in enumerate(requests):
        _finish_grasps(mask[row], request, spec)
    if spec.denoiser["name"] == "inpainting_unet":  # it also predicts observations, which nothing commits
        return torch.stack(actions), pad_axes(mask, {2: (0, sample_dim - len(kinds))})
    return torch.stack(actions), mask if len(kinds) == sample_dim else torch.stack(weights)


def _finish_grasps(mask_HW: Tensor, request: ChunkRequest, spec: PolicySpec) -> None:
    """A gripper that will have begun to move keeps the old chunk's next waypoints, or it could stop or turn back."""
    if request.committed is None or request.latency < 2:
        return
    moves = np.abs(request.committed[request.latency - 1] - request.committed[0])
    begun = [
        each
        for each, move in zip(spec.controlled_robot.columns, moves, strict=True)
        if each.kind == "gripper" and move > BEGUN * ((each.high or 0) - (each.low or 0))
    ]
    first, count = spec.policy.first_action, len(request.committed[:: spec.policy.waypoint_stride])
    mask_HW[first : first + count, torch.tensor([each in begun for each in spec.sample_columns])] = 1


def soft_mask(steps: int, latency: int) -> Tensor:
    """1 for the actions that will have run, then falling off exponentially over the rest."""
    left = (steps - torch.arange(steps)) / (steps - latency + 1)
    return torch.where(left < 1, left * left.expm1() / (math.e - 1), 1.0)
