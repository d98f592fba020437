"""Augmentation of frames (B,T,3,H,W). The frames of a row all change alike."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from diffpolicy.core import pad_axes
from diffpolicy.core.fused.frames import recolour, repaint, shifted, suits_frames
from diffpolicy.core.images import crop_rows
from diffpolicy.utils.random import BatchRandom
from diffpolicy.utils.transfers import constant

LUMA = (0.299, 0.587, 0.114)
TINT = 0.25  # of the strength: lighting changes a scene's colour less than its brightness
CLUTTER_ONLY = 0.3  # of the changed samples
BOXES, BOX_CHANCE, BOX_SIZES = 8, 0.7, (0.04, 0.3)  # the latter, as shares of the frame's height
WAVES, MAX_WAVE_LEVELS, MAX_WAVE_RADIANS = 3, 50, 100


def shift(frames: Tensor, pixels: int, random: BatchRandom) -> Tensor:
    if suits_frames(frames):
        return shifted(frames, torch.stack([random.randint(2 * pixels + 1) - pixels for _ in range(2)], dim=1))
    padded = pad_axes(frames, dict.fromkeys((-2, -1), (pixels, pixels)), mode="replicate")
    return crop(padded, (frames.shape[-2], frames.shape[-1]), random)


def crop(frames: Tensor, size: tuple[int, int], random: BatchRandom | None) -> Tensor:
    """Without `random`, the centre."""
    down, across = frames.shape[-2] - size[0], frames.shape[-1] - size[1]
    if random:
        return crop_rows(frames, random.randint(down + 1), random.randint(across + 1), size)
    return frames[..., down // 2 : down // 2 + size[0], across // 2 : across // 2 + size[1]]


def jitter_colours(frames: Tensor, strength: float, random: BatchRandom) -> Tensor:
    """uint8 -> floats in [-1, 1], with the saturation, contrast, brightness and tint scaled by 1 ± `strength`."""
    changes = (strength * (2 * random.rand(6) - 1))[:, None]
    saturation, contrast, brightness, tint = changes.split([1, 1, 1, 3], dim=2)
    # All four are linear, so one matrix product over the pixels does them together.
    gain, luma = (1 + brightness) * (1 + TINT * tint), constant(LUMA, changes.device)[:, None]
    of_pixel = ((1 + saturation) * torch.eye(3, device=changes.device) - saturation * luma) * (1 + contrast)
    weights = torch.cat([of_pixel, -contrast * luma.expand(3, 3)], dim=1) * gain
    mixes = torch.cat([weights / 127.5, gain - 1 - weights.sum(dim=1, keepdim=True)], dim=1)
    return recolour(frames, mixes)


def change_background(frames: Tensor, colours: Sequence[Sequence[int]], chance: float, random: BatchRandom) -> Tensor:
    """Paints over the pixels that have about one of the background's `colours`, in that share of the uint8 rows.

    Going by colour works for a camera that moves too, and leaves the robot and the objects in front of the paint.
    """
    colour_B3 = constant(colours, frames.device)[random.randint(len(colours))].float()
    draw, style, texture = random.rand(3).unbind(1)
    keeps_surface = (style < CLUTTER_ONLY)[:, None]
    grey, saturation, hue = random.rand(5).split([1, 1, 3], dim=1)
    surface_B3 = colour_B3.where(keeps_surface, 255 * (0.1 + 0.8 * grey + saturation * (hue - 0.5)).clamp(0, 1))
    paint = _paint(surface_B3, ~keeps_surface, (frames.shape[-2], frames.shape[-1]), random)
    return repaint(frames, paint, colour_B3, (1.5 * texture).where(style >= CLUTTER_ONLY, 1.0), (draw < chance).float())


def _paint(surface_B3: Tensor, is_patterned_B1: Tensor, size: tuple[int, int], random: BatchRandom) -> Tensor:
    """(B,3,H,W): a surface with waves and boxes on it. Each of those K is a column times a row, so they add up fast."""
    down, across = (torch.linspace(0, 1, side, device=surface_B3.device) for side in size)
    y, x, extent, aspect, presence, colours = random.rand(BOXES, 8).split([1, 1, 1, 1, 1, 3], dim=2)
    half = (BOX_SIZES[0] + (BOX_SIZES[1] - BOX_SIZES[0]) * extent**2) / 2
    boxes = (
        (255 * colours - surface_B3[:, None]) * (presence < BOX_CHANCE),
        (down - y).abs() < half * (0.6 + 0.8 * aspect),
        (across - x).abs() < half * (1.4 - 0.8 * aspect) * size[0] / size[1],
    )
    rate_y, phase_y, rate_x, phase_x, tints = random.rand(WAVES, 7).split([1, 1, 1, 1, 3], dim=2)
    waves = (
        MAX_WAVE_LEVELS * (random.rand(1) ** 2 * is_patterned_B1)[..., None] * (1 + tints) / 2,
        torch.cos(MAX_WAVE_RADIANS * rate_y**2 * down + math.tau * phase_y),
        torch.cos(MAX_WAVE_RADIANS * rate_x**2 * across + math.tau * phase_x),
    )
    colours_BK3, columns_BKH, rows_BKW = (torch.cat(each, dim=1) for each in zip(boxes, waves, strict=True))
    layers = (colours_BK3[..., None] * columns_BKH[:, :, None]).flatten(2).mT @ rows_BKW
    return layers.unflatten(1, (3, -1)).add_(surface_B3[..., None, None])
