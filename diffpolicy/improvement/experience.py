"""Rollouts as a critic sees them. Only every `waypoint_stride`th frame counts.

Axes: F frames, E episodes, N executed waypoints, A action, W a sample's columns.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.improvement.samplers.critic import state_of
from diffpolicy.policy import Policy

FRAMES_AT_ONCE = 128


class Experience(NamedTuple):
    """Episodes end to end, each cut at its first success. A chunk starts at every frame, not only where one was due."""

    states: Tensor
    """(F,S): the policy's own features."""
    chunks: Tensor
    """(F,N,W): the actions from each frame on, as the denoiser sees them."""
    actions: Tensor
    """(F,A), in the dataset's units."""
    scores: Tensor
    """(F,), after each action. Zero where there is only an outcome."""
    lengths: Tensor
    """(E,)"""
    successes: Tensor
    """(E,)"""

    @property
    def ends(self) -> Tensor:
        """(E,): each episode's last frame."""
        return self.lengths.cumsum(0) - 1

    def per_frame(self, values_E: Tensor) -> Tensor:
        return values_E.repeat_interleave(self.lengths)


class Examples(NamedTuple):
    """What the denoiser could learn from each frame. They are not kept beyond their round."""

    features: Tensor
    """(F,G): joined, as the observation MLP takes them."""
    windows: Tensor
    """(F,H,W): the actions over the whole horizon."""


Tensors = TypeVar("Tensors", Experience, Examples)


def joined(parts: Sequence[Tensors]) -> Tensors:
    return type(parts[0])(*map(torch.cat, zip(*parts, strict=True)))


def executed_waypoints(policy: Policy) -> int:
    return math.ceil(policy.n_action_steps / policy.spec.policy.waypoint_stride)


@torch.no_grad()
def experience_of(
    policy: Policy, observe: Callable[[Tensor], Observations], actions: Tensor, scores: Tensor, success: bool
) -> tuple[Experience, Examples]:
    """One episode. `observe` gives the prepared observations that the policy has at the given frames."""
    states, examples, first, stride = [], [], policy.first_action, policy.spec.policy.waypoint_stride
    kept = torch.arange(0, len(actions), stride)
    for frames in kept.split(FRAMES_AT_ONCE):
        encoded = policy.encode_obs(observe(frames))
        window = actions[(frames[:, None] + stride * (torch.arange(policy.horizon) - first)).clamp(0, len(actions) - 1)]
        window = policy.preprocessor.encode_actions(window.to(policy.device), encoded.stages)
        states.append(state_of(encoded.features).cpu())
        examples.append(Examples(policy.encoder.join(encoded.features).cpu(), window.cpu()))
    whole = joined(examples)
    chunks = whole.windows[:, first : first + executed_waypoints(policy)]
    reached = scores[(kept + stride - 1).clamp(max=len(scores) - 1)]
    outcome = torch.tensor([len(kept)]), torch.tensor([success])
    return Experience(torch.cat(states), chunks, actions[kept], reached, *outcome), whole
