"""A kind of observation from outside the package: a lidar's ranges, reduced to the nearest in each sector."""

import numpy as np
from torch import nn

from diffpolicy.modalities import Modality
from diffpolicy.registry import MODALITIES

SECTORS = 8


@MODALITIES.register("lidar")
class Lidar(Modality):
    summary = "ranges in metres"

    def __init__(self, key, design, shape: tuple[int]):
        super().__init__(key, design, shape)
        self.normalizer_shape = ()  # one scale for all sectors

    @staticmethod
    def recognises(info):
        return info.shape == (1440,) and info.dtype == np.float32

    def prepare(self, values):
        return values.unflatten(-1, (SECTORS, -1)).amin(-1)

    def to_input(self, values, random=None):
        return values + 0.01 * random.rand(1, SECTORS).to(values) if random else values

    def new_encoder(self):
        encoder = nn.Linear(SECTORS, 4)
        encoder.steps, encoder.features = self.steps, 4
        return encoder
