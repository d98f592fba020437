"""A camera encoder that suits a CPU: a few narrow layers, then keypoints from a map that is still fine."""

from collections.abc import Sequence
from itertools import pairwise

from pydantic import PositiveInt
from torch import Tensor, nn

from diffpolicy.models.encoders.camera import CameraEncoder, SpatialSoftmax, conv_layer
from diffpolicy.registry import ENCODERS
from diffpolicy.utils.errors import require


@ENCODERS.register("small_cnn")
class SmallCnn(CameraEncoder):
    def __init__(
        self,
        history: int,
        channels: Sequence[PositiveInt] = (16, 32, 32, 32),
        strides: Sequence[PositiveInt] = (2, 2, 1, 1),
        keypoints: PositiveInt = 32,
    ) -> None:
        super().__init__()
        require(0 < len(channels) == len(strides), "encoder.channels and encoder.strides need an entry per layer.")
        self.steps, self.features = history, 2 * keypoints
        self.layers = nn.Sequential()
        for (inputs, outputs), stride in zip(pairwise([3, *channels]), strides, strict=True):
            self.layers.extend(conv_layer(inputs, outputs, stride))
        self.pool = SpatialSoftmax(channels[-1], keypoints)

    def forward(self, frames: Tensor) -> Tensor:
        return self.pool(self.layers(frames.flatten(0, 1))).unflatten(0, frames.shape[:2])
