"""Draws what a policy sees and intends over an episode's video, to show why it fails."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.profile import read_trajectory
from diffpolicy.data.source import episode_numbers
from diffpolicy.data.windows import Observations
from diffpolicy.envs import Environment
from diffpolicy.evaluation.plans import attention_pictures, plans_along
from diffpolicy.evaluation.rollout import Episode
from diffpolicy.evaluation.video import pictures, side_by_side, write_video
from diffpolicy.models.encoders.camera import SpatialSoftmax
from diffpolicy.policy import Policy
from diffpolicy.policy.chunking import stacked
from diffpolicy.policy.inputs import checked_observations
from diffpolicy.utils.console import progress
from diffpolicy_client.controller import Controller

PENDING, DONE, RECORDED = "#e6194b", "#9a9a9a", "white"
HEIGHT, PLOTS_IN_A_ROW, PLOT_HEIGHT = 320, 7, 80
COLOURS = [tuple(colour) for colour in colormaps["tab20"](range(20), bytes=True)[:, :3].tolist()]


def annotated_replay(env: Environment, episode: Episode, policy: Policy) -> Iterator[np.ndarray]:
    """Frames (H,W,3) uint8: the scene with the current chunk, then what the policy saw when it planned that."""
    env.reset(episode.seed)
    controller, actions = Controller(policy.spec.metadata), np.array(episode.actions)
    for start, stop in pairwise(dict.fromkeys([0, *episode.chunk_starts, len(actions)])):
        for step in range(start, stop):
            seen = checked_observations(env.observe(policy.spec.modalities), policy.spec, history=False)
            controller.observe({key: values.numpy() for key, values in seen.items()})
            if step == start:
                cameras = _panels(policy, stacked([controller.history], policy.spec))
            scene = Image.fromarray(env.render())
            if place := getattr(env, "place_actions", None):
                _draw_path(scene, place(actions[start:stop]), step - start)
            else:
                _draw_columns(scene, actions, start, stop, step)
            yield side_by_side([scene, *cameras])
            env.step(actions[step])


def write_overlays(policy: Policy, dataset: Dataset, episodes: Sequence[int], folder: Path) -> list[Path]:
    """A video of each recorded episode: its cameras, what the policy saw, and its plans over the recorded actions."""
    source, numbers = dataset.source, episode_numbers(dataset.source)
    videos = [folder / f"episode_{numbers[episode]}.mp4" for episode in episodes]
    with progress("Drawing overlays", len(episodes)) as advance:
        for episode, video in zip(episodes, videos, strict=True):
            write_video(video, _annotated_recording(policy, dataset, episode), max(1, round(source.fps or 10)))
            advance()
    return videos


def _annotated_recording(policy: Policy, dataset: Dataset, episode: int) -> Iterator[np.ndarray]:
    source, names = dataset.source, [column.name for column in dataset.profile.robot.columns]
    actions = read_trajectory(source, [], dataset.action_keys, episode).actions
    keys = [key for key, info in source.keys.items() if info.kind == "image" and key not in source.not_observed]
    cameras = [pictures(source, key, episode) for key in keys if episode not in source.gaps.get(key, ())]
    for start, obs, plans in plans_along(policy, source, episode):
        panels = _panels(policy, obs)
        for step in range(start, start + len(plans)):
            images = [*map(next, cameras), *panels]
            top = side_by_side(images, HEIGHT) if images else np.zeros((0, 3 * HEIGHT, 3), np.uint8)
            yield np.vstack([top, np.asarray(_plots(top.shape[1], names, actions, plans, start, step))])


def _plots(width: int, names: list[str], actions: np.ndarray, plans: np.ndarray, start: int, step: int) -> Image.Image:
    """Each column of `plans` (steps, samples, A) over that of the episode's `actions`, for a chunk on either side."""
    across = min(len(names), PLOTS_IN_A_ROW)
    image = Image.new("RGB", (width, PLOT_HEIGHT * -(-len(names) // across)))
    draw, low, span = ImageDraw.Draw(image), actions.min(0), np.maximum(np.ptp(actions, axis=0), 1e-9)
    first = max(0, start - len(plans))
    lines = [(first, actions[first : start + 2 * len(plans)], RECORDED)]
    lines += [(start, plan, PENDING) for plan in plans.swapaxes(0, 1)]
    for column, name in enumerate(names):
        left, top = column % across * width / across, column // across * PLOT_HEIGHT
        x = left + (np.arange(len(actions)) - start + len(plans)) / len(plans) * 0.3 * width / across
        draw.line([x[step], top + 14, x[step], top + PLOT_HEIGHT], fill=DONE)
        draw.text((left, top), name.encode("ascii", "replace").decode())
        for since, values, colour in lines:
            y = top + PLOT_HEIGHT * (0.9 - 0.65 * (values[:, column] - low[column]) / span[column]).clip(0, 1)
            draw.line(np.column_stack([x[since : since + len(y)], y]).ravel().tolist(), fill=colour)
    return image


@torch.inference_mode()
def camera_keypoints(policy: Policy, obs: Observations) -> dict[str, Tensor]:
    """For each camera, the keypoints (K,2) in the first row's newest frame: x and y from -1 to 1."""
    frames = {key: values[:1].to(policy.device) for key, values in policy.preprocessor.prepare(obs).items()}
    found = {key: points[0] for each in policy.objectives.values() for key, points in each.keypoints(frames).items()}
    for key, pixels in policy.preprocessor.normalize(frames).items():
        found[key] = _pooled_keypoints(policy.encoder.by_key[key], pixels)
    return found


def _pooled_keypoints(encoder: torch.nn.Module, pixels: Tensor) -> Tensor:
    found = [pixels.new_empty(0)]
    with ExitStack() as hooks:
        for pool in (module for module in encoder.modules() if isinstance(module, SpatialSoftmax)):
            hooks.enter_context(pool.register_forward_hook(lambda _, __, keypoints: found.append(keypoints[-1])))
        encoder(pixels)
    return torch.cat(found).view(-1, 2)


def _panels(policy: Policy, obs: Observations) -> list[Image.Image]:
    """Each camera with the policy's attention, and with its encoder's keypoints if it has any."""
    keypoints, panels = camera_keypoints(policy, {key: obs[key] for key in policy.spec.cameras}), []
    for key, image in attention_pictures(policy, obs).items():
        panels.append(image := Image.fromarray(side_by_side([image], HEIGHT)))
        for number, place in enumerate((keypoints[key].cpu().numpy() + 1) / 2 * image.size if key in keypoints else ()):
            _dot(image, place, 4, COLOURS[number % len(COLOURS)])
    return panels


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
