"""Chunks for an agent that keeps moving. Axes: B batch, H horizon, A action.

Real-time chunking (Black, Galliker and Levine, 2025) samples a chunk that continues the actions already committed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from diffpolicy.core import pad_axes
from diffpolicy.data.windows import Observations
from diffpolicy.models.inpainting_unet import InpaintingUnet1D
from diffpolicy.policy.policy import OUT_OF_MEMORY_FIX, Policy
from diffpolicy.policy.preprocessor import EncodedObs
from diffpolicy.utils.errors import memory_errors_as_user_errors
from diffpolicy.utils.transfers import upload
from diffpolicy_client.schedule import ChunkRequest


def max_action_steps(policy: Policy) -> int:
    """How far a prediction reaches, beyond the `n_action_steps` that are usually run."""
    return policy.horizon - policy.first_action


def plan_chunks(
    policy: Policy, obs: Observations, generators: Sequence[torch.Generator], requests: Sequence[ChunkRequest]
) -> list[np.ndarray]:
    """`policy.plan`, with each row as long as its request says, and a continuation of what that has committed."""
    guided = any(request.committed is not None for request in requests)
    if not guided and all(request.steps == policy.n_action_steps for request in requests):
        return list(policy.plan(obs, generators))
    draw = partial(policy.draw_noise, generators)
    # Rows differ in how many actions will have run, and each goes on from its own.
    latencies = tuple(0 if request.committed is None else request.latency for request in requests)
    with torch.inference_mode(), memory_errors_as_user_errors(OUT_OF_MEMORY_FIX):
        encoded = policy.encode_obs(policy.preprocessor.prepare(obs))
        if guided:
            rows = zip(*(_commitment(policy, request) for request in requests), strict=True)
            actions, weights = (upload(torch.stack(values), policy.device) for values in rows)
            futures = _continue(policy, encoded, draw, latencies, actions, weights).cpu().numpy()
        else:
            futures = policy.sample_actions(encoded, draw(), draw).cpu().numpy()
    return [chunk[: request.steps] for chunk, request in zip(futures, requests, strict=True)]


def _continue(
    policy: Policy,
    encoded: EncodedObs,
    draw: Callable[[], Tensor],
    latencies: Sequence[int],
    actions: Tensor,
    weights: Tensor,
) -> Tensor:
    """`policy.sample_actions`, held to the committed `actions` (B,H,A) by `weights` (B,H,1)."""
    # The last chunk was planned in the frame of an older observation.
    known = policy.preprocessor.encode_actions(actions, encoded.stages).where(weights > 0, 0.0)
    if isinstance(policy.denoiser, InpaintingUnet1D):  # it also predicts observations, which nothing commits
        free = policy.denoiser.observed
        weights = pad_axes(weights.expand(-1, -1, policy.sample_dim - free), {2: (0, free)})
    sample = policy.sample(encoded, draw(), draw, known, weights)
    committed = actions[:, policy.first_action :]
    futures = {n: policy.decode_actions(sample, encoded, committed[:, :n] if n else None) for n in set(latencies)}
    return torch.stack([futures[latency][row] for row, latency in enumerate(latencies)])


def _commitment(policy: Policy, request: ChunkRequest) -> tuple[Tensor, Tensor]:
    """The committed actions at their places in the horizon (H,A), and how much each place counts (H,1)."""
    if request.committed is None:
        return torch.zeros(policy.horizon, policy.spec.action_dim), torch.zeros(policy.horizon, 1)
    committed = torch.tensor(request.committed, dtype=torch.float32)
    around = {0: (policy.first_action, max_action_steps(policy) - len(committed))}
    weights = soft_mask(len(committed), request.latency)[:, None]
    return pad_axes(committed, around, mode="replicate"), pad_axes(weights, around)


def soft_mask(steps: int, latency: int) -> Tensor:
    """1 for the actions that will have run, then falling off exponentially over the rest."""
    left = ((steps - torch.arange(steps)) / (steps - latency + 1)).clamp(max=1)
    return left * left.expm1() / (math.e - 1)
