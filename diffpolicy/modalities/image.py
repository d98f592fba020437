"""Camera frames, from how they are stored to how encoders take them."""

import numpy as np
import torch
from torch import Tensor

from diffpolicy.core import letterbox, resize
from diffpolicy.data.pixels import PIXELS_ADVICE, are_pixels, probed_white
from diffpolicy.data.source import EpisodeSource, View
from diffpolicy.utils.errors import require


def fit_frames(frames: Tensor, size: tuple[int, int] | None, keep_aspect: bool) -> Tensor:
    """uint8 grey, RGB or RGBA (...,H,W,C) -> RGB (...,3,h,w). Training and prediction both come through here."""
    frames = frames[..., :3].expand(*frames.shape[:-1], 3).movedim(-1, -3)
    if size is None:
        return frames
    return letterbox(frames, size) if keep_aspect else resize(frames, size)


class CameraReader:
    """Reads one camera as uint8 at training resolution, whether it holds bytes, floats to 255 or floats to 1."""

    dtype = np.dtype(np.uint8)

    def __init__(self, source: EpisodeSource, key: str, size: tuple[int, int] | None, keep_aspect: bool) -> None:
        self.source, self.key, self.size, self.keep_aspect = source, key, size, keep_aspect
        self.stored = source.keys[key]
        self.shape = (*(size or self.stored.image_shape[:2]), 3)
        self._described = View(source)
        self._white = probed_white(self._described, key)
        self.settings = keep_aspect, self._white

    def read(self, episode: int, start: int, stop: int) -> Tensor:
        """(stop - start, h, w, 3) uint8."""
        values = self.source.read(self.key, episode, start, stop)
        if values.dtype != np.uint8:
            valid = are_pixels(values, self._white)
            require(
                valid.all(),
                f"Camera '{self.key}' is not within 0 to {self._white} at episode {self._described.label(episode)}, "
                f"frame {start + valid.argmin()}. {PIXELS_ADVICE}",
            )
            values = np.rint(values.astype(np.float32, copy=False) * (255 / self._white)).astype(np.uint8)
        frames = torch.tensor(values)
        frames = frames.movedim(1, -1) if self.stored.channels_first else frames
        return fit_frames(frames, self.size, self.keep_aspect).movedim(1, -1).contiguous()
