"""What a policy observes, looks at and plans along an episode. Axes: B batch, T observation steps, A action."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.windows import Observations
from diffpolicy.policy import Policy
from diffpolicy.utils.random import new_generator
from diffpolicy_client.controller import ChunkRequest

SAMPLES = 4
PATCHES, PATCHES_AT_ONCE = 48, 16
BLURRED_SIZE = 2, 2
CLEAR_CHANGE = 0.1  # of a normalised action. Less is drawn fainter, so that a camera that is ignored stays unmarked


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


@torch.inference_mode()
def attention(policy: Policy, obs: Observations) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Where a policy looks, by occlusion (Zeiler and Fergus, 2014), which needs nothing of the encoder.

    From one row of observations (1,T,...): each camera's newest frame as the policy gets it, (H,W,3) uint8, and how far
    blurring away each patch of a grid (h,w) moves the normalised plan, when that is sampled from the same noise.
    """
    prepared = {key: values.to(policy.device) for key, values in policy.preprocessor.prepare(obs).items()}
    prepared = policy.preprocessor.reframe(prepared, None)
    features, found = policy.encode_obs(prepared).features, {}

    def plans(key: str, frames: Tensor) -> Tensor:
        def repeated(values: Tensor) -> Tensor:
            return values.repeat_interleave(len(frames), 0)

        def noise() -> Tensor:
            return repeated(policy.draw_noise([generator]))

        known = {other: repeated(features[other]) for other in policy.spec.cameras if other in features.keys() - {key}}
        inputs = {name: repeated(values) for name, values in prepared.items() if name not in known} | {key: frames}
        generator = new_generator(0)
        return policy.denoise(policy.encode_obs(inputs, known).cond, noise(), noise, None)[:, policy.first_action :]

    for key in policy.spec.cameras:
        frames, (height, width) = prepared[key][0].float(), prepared[key].shape[-2:]
        rows = max(1, round((PATCHES * height / width) ** 0.5))
        grid = rows, max(1, PATCHES // rows)
        blurred = interpolate(adaptive_avg_pool2d(frames, BLURRED_SIZE), (height, width), mode="bilinear")
        # Soft edges, since a hard one is itself a feature that an encoder responds to.
        patches = torch.eye(grid[0] * grid[1], device=policy.device).view(-1, 1, *grid)
        masks = (2 * interpolate(patches, (height, width), mode="bilinear")).clamp(max=1)[:, None]
        hidden = [plans(key, frames.lerp(blurred, part).round().byte()) for part in masks.split(PATCHES_AT_ONCE)]
        change = (torch.cat(hidden) - plans(key, prepared[key])).abs().mean((1, 2))
        found[key] = prepared[key][0, -1].movedim(0, -1).cpu().numpy(), change.view(grid).cpu().numpy()
    return found


def attention_pictures(policy: Policy, obs: Observations) -> dict[str, Image.Image]:
    """Each camera's frame under a heat map. The cameras share one scale."""
    found, pictures = attention(policy, obs), {}
    peak = max([CLEAR_CHANGE, *(change.max() for _, change in found.values())])
    for key, (frame, change) in found.items():
        levels = Image.fromarray(np.float32(change / peak)).resize(frame.shape[1::-1], Image.Resampling.BICUBIC)
        heat = np.asarray(levels).clip(0, 1)
        colours, opacity = colormaps["cool"](heat, bytes=True)[..., :3], 0.7 * heat[..., None]
        pictures[key] = Image.fromarray((frame * (1 - opacity) + colours * opacity).astype(np.uint8))
    return pictures
