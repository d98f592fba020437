"""An auxiliary loss: labels that only the dataset has teach the encoders what to look for."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.policy.normalizer import Normalizer
from diffpolicy.policy.objectives.objective import Objective
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import OBJECTIVES
from diffpolicy.utils.errors import require
from diffpolicy.utils.random import BatchRandom

HIDDEN = 128


@OBJECTIVES.register("auxiliary")
class Auxiliary(Objective):
    """The mean squared error of the newest labels, predicted from the newest features."""

    def __init__(
        self,
        keys: Sequence[str] = (),  # vectors that the camera and point-cloud encoders must also predict
        weight: PositiveFloat = 1.0,  # of that loss, beside the actions'
    ) -> None:
        super().__init__()
        self.labels, self.weight = keys, weight

    def build(self, spec: PolicySpec, feature_dims: Mapping[str, int]) -> None:
        self._inputs = [key for key, kind in spec.modalities.items() if kind.group != "vectors" and key in feature_dims]
        require(self._inputs, "auxiliary.keys teaches the encoder of a camera or a cloud, and this policy has none.")
        self.normalizers = {key: Normalizer(spec.labels[key]) for key in self.labels}
        self.label_normalizers = nn.ModuleList(self.normalizers.values())
        inputs, size = sum(feature_dims[k] for k in self._inputs), sum(math.prod(spec.labels[k]) for k in self.labels)
        self.layers = nn.Sequential(nn.Linear(inputs, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, size))

    def warnings(self, spec: PolicySpec) -> Iterator[str]:
        mirrors = {label: each for label, each in spec.transforms.items() if each and each["name"] == "mirror"}
        for label, mirror in mirrors.items():
            for key in (key for key in self.labels if key not in (*mirror["points"], *mirror["poses"])):
                yield (
                    f"Frames are mirrored, and the label '{key}' is not. If it is a position, add it to "
                    f"transforms.{label}.points or .poses, or else set transforms.{label}=null."
                )

    def loss(self, batch: Batch, rows: slice, features: Observations, random: BatchRandom | None) -> Tensor:
        predicted = self.layers(torch.cat([features[key][:, -1] for key in self._inputs], dim=-1))
        labels = [norm(batch.vectors[key][rows, -1].to(predicted.device)) for key, norm in self.normalizers.items()]
        errors = predicted - torch.cat([label.reshape(len(label), -1) for label in labels], dim=-1)
        return errors.square().mean() * (self.weight * len(errors) / len(batch.actions))
