"""Fills in the settings that were left at `auto`, from the data and the device."""

import math
from collections.abc import Sequence

import torch

from diffpolicy.config.settings import AUTO, TrainConfig
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.source import joined_width
from diffpolicy.utils.console import say

CPU_PIXELS, GPU_PIXELS = 96 * 128, 240 * 320
CHANNELS_PER_ACTION = 1.5  # the first level must carry every column's noise, and something besides


def choose_sizes(config: TrainConfig, dataset: Dataset, device: torch.device) -> None:
    """Changes `config`, so that a run saves the sizes and resumes with them on any device."""
    keys, on_cpu = dataset.source.keys, device.type == "cpu"
    observed = [keys[key] for key in dataset.obs_keys]
    frames = [info.image_shape[:2] for info in observed if info.kind in ("image", "depth")]
    costly = bool(frames) or any(info.kind == "point_cloud" for info in observed)
    action_dim = joined_width(dataset.source, dataset.action_keys)
    width = max(32, 16 * math.ceil(CHANNELS_PER_ACTION * action_dim / 16))
    sizes = {
        # A crop was chosen for the frames as they are.
        "image.resize": None if config.image.crop else _shrunk(frames, CPU_PIXELS if on_cpu else GPU_PIXELS),
        "train.batch_size": (32 if on_cpu else 64) if costly else 256,
        "train.noise_draws": 4 if costly else 1,
        "denoiser.down_dims": [width, 2 * width],
    }
    for key in config.auto:
        section, name = key.split(".")
        if section == "denoiser":
            config.denoiser[name] = sizes[key]
        else:
            setattr(getattr(config, section), name, sizes[key])
    if chosen := [f"{key}={sizes[key]}".replace(" ", "") for key in config.auto if sizes[key] != AUTO[key]]:
        say(f"Sizes     {' '.join(chosen).replace('(', '[').replace(')', ']')}")
    config.auto = []


def _shrunk(frames: Sequence[tuple[int, ...]], most_pixels: int) -> tuple[int, int] | None:
    """The largest frame's shape within `most_pixels`, in multiples of 8; None if every frame is within it."""
    height, width = max(frames, key=math.prod, default=(0, 0))
    if height * width <= most_pixels:
        return None
    scale = math.sqrt(most_pixels / (height * width))
    return 8 * max(1, round(height * scale / 8)), 8 * max(1, round(width * scale / 8))
