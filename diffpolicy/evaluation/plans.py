"""What a policy observes and plans along a recorded episode. Axes: B batch, T observation steps, A action."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.windows import Observations
from diffpolicy.policy import Policy
from diffpolicy.utils.random import new_generator
from diffpolicy_client.controller import ChunkRequest

SAMPLES = 4


def observations(
    policy: Policy, source: EpisodeSource, episode: int, steps: Sequence[int], batch_size: int = 1
) -> Iterator[Observations]:
    """Batches (B,T,...) as `Policy.plan` takes them. Of a camera, only the frames that they hold are decoded."""
    kinds, stride = policy.spec.modalities, policy.spec.policy.waypoint_stride
    tables = {key: kind.table(source, [episode], None) for key, kind in kinds.items() if kind.group == "vectors"}
    for newest in torch.tensor(steps).split(batch_size):
        batch = {}
        for key, kind in kinds.items():
            frames = (newest[:, None] + stride * torch.arange(1 - kind.steps, 1)).clamp(min=0)
            if key in tables:
                batch[key] = tables[key].gather(frames)
            else:
                values = [kind.read(source, episode, frame, frame + 1) for frame in frames.flatten().tolist()]
                batch[key] = torch.from_numpy(np.concatenate(values)).unflatten(0, frames.shape)
        yield batch


def plans_along(policy: Policy, source: EpisodeSource, episode: int) -> Iterator[tuple[int, Observations, np.ndarray]]:
    """Each step at which the policy would plan, what it observes there, and its plans (steps, SAMPLES, A)."""
    length, generators = source.episode_lengths[episode], [new_generator(seed) for seed in range(SAMPLES)]
    steps, requests = range(0, length, policy.n_action_steps), [ChunkRequest(policy.n_action_steps)] * SAMPLES
    for step, obs in zip(steps, observations(policy, source, episode, steps), strict=True):
        repeated = {key: values.repeat_interleave(SAMPLES, 0) for key, values in obs.items()}
        yield step, obs, np.stack(policy.plan(repeated, generators, requests), axis=1)[: length - step]
