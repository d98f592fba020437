"""A camera encoder that looks along time, and can be fed one frame at a time.

Axes: B batch, T frames, C channels, H height, W width.
"""

from collections.abc import Sequence
from itertools import pairwise, zip_longest
from typing import Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from diffpolicy.core import CausalConv3d
from diffpolicy.core.fused.camera import Stage, image_layers, suits_image_layers
from diffpolicy.models.encoders.camera import SpatialSoftmax, StreamingEncoder, group_norm
from diffpolicy.registry import ENCODERS
from diffpolicy.utils.errors import require


class CausalLayer(nn.Module):
    """Joins each frame with the one `dilation` steps earlier, if `dilation` is not 0."""

    def __init__(self, inputs: int, outputs: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.conv = CausalConv3d(
            inputs,
            outputs,
            kernel_size=(2 if dilation else 1, stride + 2, stride + 2),
            stride=(1, stride, stride),
            padding="causal",
            dilation=(dilation or 1, 1, 1),
            bias=False,
            padding_mode="replicate",  # a stream's first frame stands in for its past, as in a window
        )
        self.norm = group_norm(outputs)

    def forward(self, x_BCTHW: Tensor, following: Sequence[Self] = (), in_bfloat16: bool = False) -> Tensor:
        """Only the frames whose past is all there: `dilation` fewer than came in.

        Then come the `following` layers, which have no dilation. The kernel is quicker for taking them together.
        """
        x_BTHWC = x_BCTHW.movedim(1, -1)
        stages = [Stage(each.conv.weight, each.conv.stride[1], each.norm) for each in (self, *following)]
        if suits_image_layers(x_BTHWC, stages):
            y = image_layers(self._joined(x_BTHWC).flatten(0, 1), stages, in_bfloat16)
            return y.unflatten(0, (len(x_BCTHW), -1)).movedim(-1, 1)
        y = self._activate(self.conv(x_BCTHW[:, :, self.dilation :], cache_x=x_BCTHW[:, :, : self.dilation]))
        return following[0](y, following[1:], in_bfloat16) if following else y

    def stream(self, frame_BC1HW: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Also returns the next frame's past."""
        if not self.dilation:
            return self(frame_BC1HW), None
        frame = frame_BC1HW.movedim(1, -1)
        window_BTHWC = torch.cat([frame] * (self.dilation + 1) if past is None else [past, frame], dim=1)
        return self(window_BTHWC.movedim(-1, 1)), window_BTHWC[:, 1:]

    def _joined(self, x_BTHWC: Tensor) -> Tensor:
        """(B, T - dilation, 1 or 2, H, W, C): what each output frame reads. A view where it can be."""
        if not self.dilation:
            return x_BTHWC[:, :, None]
        if x_BTHWC.shape[1] == 2:
            return x_BTHWC[:, None]
        return torch.stack([x_BTHWC[:, : -self.dilation], x_BTHWC[:, self.dilation :]], dim=2)

    def _activate(self, x_BCTHW: Tensor) -> Tensor:
        frames = x_BCTHW.transpose(1, 2).flatten(0, 1)  # normalised one by one, or time would leak
        return self.norm(frames).relu_().unflatten(0, (x_BCTHW.shape[0], -1)).transpose(1, 2)


@ENCODERS.register("causal_video")
class CausalVideoEncoder(StreamingEncoder):
    """Keypoints of the newest step, from layers that together look back over exactly the history.

    Because they look no further, a stream gives what the window would. Dilations double from layer to
    layer, and a history too long for the given layers adds more of the last width.
    """

    steps = 1
    in_bfloat16 = False
    """Whether the CPU kernel multiplies in bfloat16 in training. A trainer sets it on the copy that it trains."""

    def __init__(
        self,
        history: int,
        channels: Sequence[PositiveInt] = (16, 32, 32, 32),
        strides: Sequence[PositiveInt] = (2, 2, 1, 1),
        keypoints: PositiveInt = 32,
    ) -> None:
        super().__init__()
        require(0 < len(channels) == len(strides), "encoder.channels and encoder.strides need an entry per layer.")
        dilations = [min(2**level, history - 2**level) for level in range((history - 1).bit_length())]
        widths = [3, *channels, *[channels[-1]] * (len(dilations) - len(channels))]
        spacings = zip_longest(strides, dilations)
        self.layers = [
            CausalLayer(inputs, outputs, stride or 1, dilation or 0)
            for (inputs, outputs), (stride, dilation) in zip(pairwise(widths), spacings, strict=True)
        ]
        self.stack = nn.Sequential(*self.layers)
        self.pool = SpatialSoftmax(channels[-1], keypoints)
        self.features = 2 * keypoints

    def forward(self, frames: Tensor) -> Tensor:
        return self.pool(self._maps(frames))[:, None]

    def with_heat_maps(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        return self.pool(maps := self._maps(frames))[:, None], self.pool.log_heat(maps)

    def _maps(self, frames: Tensor) -> Tensor:
        x_BCTHW, last = frames.transpose(1, 2), max(sum(layer.dilation > 0 for layer in self.layers) - 1, 0)
        in_bfloat16 = self.in_bfloat16 and self.training
        for layer in self.layers[:last]:
            x_BCTHW = layer(x_BCTHW, (), in_bfloat16)
        x_BCTHW = self.layers[last](x_BCTHW, self.layers[last + 1 :], in_bfloat16)
        return x_BCTHW[:, :, x_BCTHW.shape[2] - 1 :].squeeze(2)  # an index would copy the gradient

    def stream(self, frame: Tensor, state: list[Tensor | None] | None) -> tuple[Tensor, list[Tensor | None]]:
        x_BCTHW, caches = frame.transpose(1, 2), []
        for layer, cache in zip_longest(self.layers, state or []):
            x_BCTHW, cache = layer.stream(x_BCTHW, cache)
            caches.append(cache)
        return self.pool(x_BCTHW[:, :, -1])[:, None], caches
