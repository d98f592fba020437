"""Draws what a policy sees and intends over an episode's video, to show why it fails."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.envs import Environment
from diffpolicy.evaluation.rollout import Episode
from diffpolicy.models.encoders.camera import SpatialSoftmax
from diffpolicy.policy import Policy
from diffpolicy.policy.chunking import stacked
from diffpolicy_client.controller import Controller

PENDING, DONE = "#e6194b", "#9a9a9a"
COLOURS = [tuple(colour) for colour in colormaps["tab20"](range(20), bytes=True)[:, :3].tolist()]


def annotated_replay(env: Environment, episode: Episode, policy: Policy) -> Iterator[np.ndarray]:
    """Frames (H,W,3) uint8: the scene with the current chunk, then what each encoder gets, with its keypoints."""
    env.reset(episode.seed)
    controller, actions = Controller(policy.spec.metadata), np.array(episode.actions)
    for start, stop in pairwise(dict.fromkeys([0, *episode.chunk_starts, len(actions)])):
        for step in range(start, stop):
            controller.observe(env.observe(policy.spec.cameras))
            history = stacked([controller.history], policy.spec)
            scene = Image.fromarray(env.render())
            if place := getattr(env, "place_actions", None):
                _draw_path(scene, place(actions[start:stop]), step - start)
            else:
                _draw_columns(scene, actions, start, stop, step)
            cameras = [_panel(*seen, scene.height) for seen in camera_keypoints(policy, history).values()]
            yield np.concatenate([np.asarray(image) for image in (scene, *cameras)], axis=1)
            env.step(actions[step])


@torch.inference_mode()
def camera_keypoints(policy: Policy, obs: Observations) -> dict[str, tuple[Tensor, Tensor]]:
    """For each camera, the first row's newest frame (3,H,W) uint8, and keypoints (K,2) in it: x and y from -1 to 1."""
    frames = {key: values[:1].to(policy.device) for key, values in policy.preprocessor.prepare(obs).items()}
    found = {key: points for each in policy.objectives.values() for key, points in each.keypoints(frames).items()}
    seen = {key: (frames[key][0, -1], points[0]) for key, points in found.items()}
    for key, pixels in policy.preprocessor.normalize(frames).items():
        image = ((pixels[0, -1] + 1) * 127.5).round().to(torch.uint8)
        seen[key] = image, _pooled_keypoints(policy.encoder.by_key[key], pixels)
    return seen


def _pooled_keypoints(encoder: torch.nn.Module, pixels: Tensor) -> Tensor:
    found = [pixels.new_empty(0)]
    pools = [module for module in encoder.modules() if isinstance(module, SpatialSoftmax)]
    hooks = [pool.register_forward_hook(lambda _, __, keypoints: found.append(keypoints[-1])) for pool in pools]
    try:
        encoder(pixels)
    finally:
        for hook in hooks:
            hook.remove()
    return torch.cat(found).view(-1, 2)


def _panel(frame: Tensor, keypoints: Tensor, height: int) -> Image.Image:
    image = Image.fromarray(frame.movedim(0, -1).cpu().numpy())
    image = image.resize((round(image.width * height / image.height), height), Image.Resampling.NEAREST)
    for number, place in enumerate((keypoints.cpu().numpy() + 1) / 2 * image.size):
        _dot(image, place, 4, COLOURS[number % len(COLOURS)])
    return image


def _draw_path(scene: Image.Image, places: np.ndarray, done: int) -> None:
    """`places` (N,2) from 0 to 1."""
    pixels = places * scene.size
    ImageDraw.Draw(scene).line(pixels.ravel().tolist(), fill=PENDING, width=2)
    for number, place in enumerate(pixels):
        _dot(scene, place, 3, DONE if number < done else PENDING)


def _draw_columns(scene: Image.Image, actions: np.ndarray, start: int, stop: int, step: int) -> None:
    """Actions that have no place in the image: a small plot of each column, on the scale of the whole episode."""
    levels = (actions[start:stop] - actions.min(0)) / np.maximum(np.ptp(actions, axis=0), 1e-9)
    width = 1 / actions.shape[1]
    for column, level in enumerate(levels.T):
        x = (column + np.linspace(0.15, 0.85, len(level))) * width
        _draw_path(scene, np.stack([x, 0.97 - 0.15 * level], axis=1), step - start)


def _dot(image: Image.Image, place: np.ndarray, radius: int, colour: str | tuple[int, ...]) -> None:
    box = [*(place - radius).tolist(), *(place + radius).tolist()]
    ImageDraw.Draw(image).ellipse(box, fill=colour, outline="black")
