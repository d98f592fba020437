"""Sizes of frames, batches and the denoiser."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.source import joined_width

CPU_PIXELS, GPU_PIXELS = 96 * 128, 240 * 320
CHANNELS_PER_ACTION = 1.5  # the first level must carry every column's noise, and something besides


def choose_sizes(config: TrainConfig, dataset: Dataset, device: torch.device) -> dict[str, tuple[Any, str]]:
    """Each setting's value, and the reason if that is not the usual one."""
    observed, on_cpu = [dataset.source.keys[key] for key in dataset.obs_keys], device.type == "cpu"
    frames = [info.image_shape[:2] for info in observed if info.modality.group == "frames"]
    # A crop was chosen for the frames as they are.
    resize = None if config.image.crop else _shrunk(frames, CPU_PIXELS if on_cpu else GPU_PIXELS)
    costly = "encoding is costly" * any(info.modality.group != "vectors" for info in observed)
    action_dim = joined_width(dataset.source, dataset.action_keys)
    width = max(32, 16 * math.ceil(CHANNELS_PER_ACTION * action_dim / 16))
    return {
        "image.resize": (resize, f"what a {'CPU' if on_cpu else 'GPU'} can afford" * bool(resize)),
        "train.batch_size": ((32 if on_cpu else 64) if costly else 256, costly),
        "train.noise_draws": (4 if costly else 1, costly),
        "denoiser.down_dims": ([width, 2 * width], f"actions have {action_dim} columns" * (width > 32)),
    }


def _shrunk(frames: Sequence[tuple[int, ...]], max_pixels: int) -> tuple[int, int] | None:
    """The largest frame's shape within `max_pixels`, in multiples of 8; None if every frame is within it."""
    height, width = max(frames, key=math.prod, default=(0, 0))
    if height * width <= max_pixels:
        return None
    scale = math.sqrt(max_pixels / (height * width))
    return 8 * max(1, round(height * scale / 8)), 8 * max(1, round(width * scale / 8))
