"""Camera frames: uint8 grey, RGB or RGBA, height x width x channel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from diffpolicy.config.design import PolicyDesign, Shape
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.pixels import PIXELS_ADVICE, are_pixels, pixel_scale, probed_pixel_scale
from diffpolicy.data.source import EpisodeSource
from diffpolicy.modalities.modality import Modality
from diffpolicy.registry import ENCODERS, MODALITIES
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import require

if TYPE_CHECKING:
    from torch import Tensor, nn

    from diffpolicy.utils.random import BatchRandom

MIN_CROP_AREA = 0.25
MAX_CPU_PIXELS = 256 * 256
BACKGROUND_COLOURS = 24
SAMPLED_EPISODES, FRAMES_PER_EPISODE, SAMPLED_SIZE = 10, 4, (96, 96)

Byte = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[Byte, Byte, Byte]


@MODALITIES.register("image")
class Image(Modality):
    priority, group, dtype = -1, "frames", np.dtype(np.uint8)
    summary = "uint8 image, height x width x channel"
    has_colour = True

    def __init__(self, key: str, design: PolicyDesign, shape: Shape, background: Sequence[Colour] = ()) -> None:
        """`background` has colours of what stays the same in the training frames, in proportion to their areas."""
        super().__init__(key, design, shape)
        self.background = background
        require(len(shape) == 3 and shape[2] in (1, 3, 4), f"'{key}' is {tuple(shape)}, which is no grey or RGB image.")
        image = design.image
        self.size = image.resize or self.shape[:2]
        self.steps, self.normalizer_shape = image.history or self.steps, None
        self.encoder_id = Image if image.shared_encoder else key
        fits = all(kept <= side for kept, side in zip(image.crop or (), self.size, strict=False))
        require(
            fits, f"image.crop={list(image.crop or ())} is larger than camera '{key}', {list(self.size)}. Crop less."
        )
        self._white: Any = lru_cache(maxsize=2)(lambda source: probed_pixel_scale(source, key))

    @staticmethod
    def recognises(info: KeyInfo) -> bool:
        # Without its channel axis, a grid of bytes may as well be a mask.
        return info.channels in (3, 4) or (info.channels == 1 and info.dtype == np.uint8 and len(info.shape) == 3)

    @classmethod
    def describe(cls, source: EpisodeSource, key: str, episodes: Sequence[int], design: PolicyDesign) -> dict[str, Any]:
        found = super().describe(source, key, episodes, design)
        if not design.image.backgrounds or found["shape"][2:] not in ((1,), (3,), (4,)):
            return found
        colours = sample_frames(source, key, episodes).median(0).values.flatten(0, 1)
        places = np.random.default_rng(0).integers(len(colours), size=BACKGROUND_COLOURS)
        return found | {"background": colours[places].round().long().tolist()}

    @staticmethod
    def shape_of(info: KeyInfo) -> Shape:
        return info.image_shape

    @staticmethod
    def fault(frames: np.ndarray) -> str:
        white = pixel_scale(frames)
        return "" if are_pixels(frames, white).all() else f"Its values are not within 0 to {white}. {PIXELS_ADVICE}"

    @staticmethod
    def preview(frame: np.ndarray, info: KeyInfo, low: float, high: float) -> np.ndarray:
        return channels_last(frame[None], info)[0, ..., :3] / (1 if frame.dtype.kind == "f" and high < 1.5 else 255)

    def read(self, source: EpisodeSource, episode: int, start: int, stop: int) -> np.ndarray:
        """Whether they are stored as bytes, as floats to 255 or as floats to 1."""
        values = source.read(self.key, episode, start, stop)
        if values.dtype != np.uint8:
            white = self._white(source)
            if not (valid := are_pixels(values, white)).all():
                fault = f"Its values are not within 0 to {white}. {PIXELS_ADVICE}"
                raise self.refusal(source, episode, start + int(valid.argmin()), fault)
            values = np.rint(values.astype(np.float32, copy=False) * (255 / white)).astype(np.uint8)
        return channels_last(values, source.keys[self.key])

    @property
    def accepted_shapes(self) -> list[Shape]:
        return [self.shape, self.shape[:2], (1, *self.shape[:2])] if self.shape[2] == 1 else [self.shape]

    def convert(self, given: np.ndarray, leading: Shape) -> np.ndarray:
        require(given.dtype == np.uint8, f"Camera '{self.key}' is {given.dtype}; give it as uint8, 0 to 255.")
        return given

    @property
    def settings(self) -> object:
        return self.design.image.resize, self.design.image.letterbox

    @property
    def fitted_size(self) -> tuple[int, int]:
        """Of the picture in a prepared frame, which a letterbox centres between bars."""
        (height, width), (box_height, box_width) = self.shape[:2], self.size
        if not self.design.image.letterbox:
            return box_height, box_width
        scale = min(box_height / height, box_width / width)
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def prepare(self, values: Tensor) -> Tensor:
        """uint8 (...,H,W,C) -> RGB (...,3,h,w)."""
        from diffpolicy.core import letterbox, resize

        frames = values[..., :3].expand(*values.shape[:-1], 3).movedim(-1, -3)
        if (size := self.design.image.resize) is None:
            return frames
        return letterbox(frames, size) if self.design.image.letterbox else resize(frames, size)

    def reframe(self, values: Tensor, random: BatchRandom | None = None) -> Tensor:
        """Shifted and cropped at random, or else cropped to the centre."""
        from diffpolicy.models.encoders import augmentation

        image = self.design.image
        if random and image.shift:
            values = augmentation.shift(values, image.shift, random)
        return augmentation.crop(values, image.crop, random) if image.crop else values

    def to_input(self, values: Tensor, random: BatchRandom | None = None) -> Tensor:
        """uint8 -> floats in [-1, 1], with other backgrounds and colours if `random` is given."""
        from diffpolicy.models.encoders import augmentation, camera

        image, values = self.design.image, self.reframe(values)
        if random and image.backgrounds and self.background:
            values = augmentation.change_background(values, self.background, image.backgrounds, random)
        if random and image.colour_jitter and self.has_colour:
            return augmentation.jitter_colours(values, image.colour_jitter, random)
        return camera.pixel_values(values)

    def new_encoder(self) -> nn.Module:
        return ENCODERS.build(self.design.encoder, self.steps)

    def warnings(self, on_cpu: bool) -> Iterator[str]:
        seen, size = math.prod(self.design.image.crop or self.size), list(self.size)
        if (kept := seen / math.prod(size)) < MIN_CROP_AREA:
            yield f"image.crop keeps about {kept:.0%} of each {size} frame of '{self.key}'. Set image.resize first."
        elif on_cpu and seen > MAX_CPU_PIXELS:
            yield f"Frames of {size} from '{self.key}' will be slow on a CPU. Try 'image.resize=[96,128]'."

    def check_fine_tune(self, old: Any) -> None:
        if self.size != old.size:
            log.warning(
                f"Frames of '{self.key}' are {[*self.size]}; init_from learnt from {[*old.size]}. See image.resize."
            )

    def example(self, random: np.random.Generator, leading: Shape) -> np.ndarray:
        return random.integers(256, size=(*leading, *self.shape), dtype=np.uint8)


def sample_frames(source: EpisodeSource, key: str, episodes: Sequence[int]) -> Tensor:
    """(N,H,W,3) floats from 0 to 255: small copies of frames from all along some of the episodes."""
    import torch

    frames = []
    for episode in episodes[:: math.ceil(len(episodes) / SAMPLED_EPISODES)]:
        for part in range(FRAMES_PER_EPISODE):
            frame = part * source.episode_lengths[episode] // FRAMES_PER_EPISODE
            frames.append(picture(source, key, episode, frame, SAMPLED_SIZE))
    return torch.stack(frames)


def picture(source: EpisodeSource, key: str, episode: int, frame: int, size: tuple[int, int]) -> Tensor:
    """(H,W,3) floats from 0 to 255."""
    import torch

    from diffpolicy.core import resize

    (stored,) = source.read(key, episode, frame, frame + 1)
    values = torch.tensor(Image.preview(stored, source.keys[key], 0, stored.max()), dtype=torch.float32)
    return resize(255 * values.expand(-1, -1, 3).movedim(-1, 0), size).movedim(0, -1).nan_to_num().clamp(0, 255)


def channels_last(frames: np.ndarray, info: KeyInfo) -> np.ndarray:
    """Stored frames (N,...) -> (N,H,W,C)."""
    return np.moveaxis(frames, 1, -1) if info.channels_first else frames.reshape(-1, *info.image_shape)
