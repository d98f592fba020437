"""Samples several chunks, and keeps the one that the critic prefers. Axes as in `critic`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffpolicy.policy.critic import Critic, repeated, state_of
from diffpolicy.policy.preprocessor import EncodedObs


def best_sample(
    policy: Any, encoded: EncodedObs, noise: Tensor, fresh_noise: Callable[[], Tensor], *held: Tensor
) -> Tensor:
    """Stands for `policy.denoise`."""
    critic: Critic = policy.critic
    cond, *each_held = (repeated(values, critic.samples) for values in (encoded.cond, *held))
    samples = policy.denoise(cond, critic.spread(noise), lambda: critic.spread(fresh_noise()), *each_held)
    samples, candidates = critic.vary(samples, noise, 1 - held[1] if held else None), critic.samples * critic.variants

    stages = [{key: repeated(values, candidates) for key, values in stage.items()} for stage in encoded.stages]
    previous = None if encoded.previous_actions is None else repeated(encoded.previous_actions, candidates)
    actions = policy.decode_actions(samples, encoded._replace(stages=stages, previous_actions=previous))
    actions = actions[:, : critic.steps]
    commands = actions if previous is None else torch.cat([previous[:, -2:], actions], dim=1)
    chunks = policy.preprocessor.encode_actions(actions[:, critic.places], stages)[:, critic.executed]
    best = critic(state_of(encoded.features), chunks, commands).argmax(dim=1)
    samples = samples.reshape(-1, candidates, *samples.shape[1:])
    return samples.gather(1, best[:, None, None, None].expand(-1, 1, *samples.shape[2:]))[:, 0]
