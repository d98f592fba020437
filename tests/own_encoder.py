"""A camera encoder from outside the package."""

from torch import nn

from diffpolicy.models.encoders.camera import CameraEncoder
from diffpolicy.registry import ENCODERS


@ENCODERS.register("mean_colour")
class MeanColour(CameraEncoder):
    def __init__(self, history, features: int = 5):
        super().__init__()
        self.steps, self.features, self.layer = history, features, nn.Linear(3, features)

    def forward(self, frames):
        return self.layer(frames.mean((-2, -1)))
