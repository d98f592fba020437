"""Teaches each task to ignore what it does not need. Axes: B batch, T steps, F features, K instructions."""

from collections.abc import Mapping
from typing import cast

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from diffpolicy.data.windows import Observations
from diffpolicy.modalities.text import Text
from diffpolicy.policy.objectives.objective import Objective
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import OBJECTIVES
from diffpolicy.utils.errors import require
from diffpolicy.utils.random import BatchRandom

START = -4.0  # the logit of the share of noise
SPEED = 10.0  # at the networks' learning rate, a feature can be given up within a few hundred steps


@OBJECTIVES.register("feature_selection")
class FeatureSelection(Objective):
    """Each `instruction` learns how far to blend each feature of `keys` with noise, and pays `weight` for one it keeps.

    Where other tasks' objects lie tells one demonstration from another, so a network memorises them by it. That gains
    less than the price, so those features become noise, which the network learns to ignore, at inference too.
    A camera counts only once its encoder is frozen, since a keypoint would be given up before it had been learnt.
    """

    is_inherited = False  # its rows are another policy's instructions

    def __init__(self, instruction: str, keys: list[str], weight: PositiveFloat = 1e-3) -> None:
        super().__init__()
        self.instruction, self.keys, self.weight = instruction, keys, weight

    def build(self, spec: PolicySpec, feature_dims: Mapping[str, int]) -> None:
        text = spec.modalities.get(self.instruction)
        require(isinstance(text, Text), f"feature_selection: '{self.instruction}' is no observed text.")
        for key in self.keys:
            is_usable = key in feature_dims and (key in spec.cameras or key in spec.vectors)
            require(is_usable, f"feature_selection: '{key}' is no observed camera or vector.")
        known = torch.tensor(cast(Text, text).choices)
        known = known if len(known) else torch.zeros(1, known.shape[1])  # sentences too many to list share one choice
        self.register_buffer("known", known, persistent=False)
        self._cameras = set(spec.cameras)
        # Flat, so that AdamW moves each entry by itself.
        self.logits = nn.ParameterList(torch.zeros(len(known) * feature_dims[key]) for key in self.keys)

    def perturb(self, inputs: Observations, encoded: Observations, random: BatchRandom) -> Tensor | float:
        known = cast(Tensor, self.known)
        tasks = (inputs[self.instruction][:, -1] @ known.T).argmax(-1)  # embeddings have unit length
        price: Tensor | float = 0.0
        for key, logits in zip(self.keys, self.logits, strict=True):
            holder = encoded if key in self._cameras else inputs
            if key in holder:
                values = holder[key].reshape(*holder[key].shape[:2], -1)
                shares_KF = (START + SPEED * logits.view(len(known), -1)).sigmoid()
                # Not by indexing, whose gradients add up in no fixed order on a GPU.
                shares = nn.functional.one_hot(tasks, len(known)).to(shares_KF) @ shares_KF
                noise = 2 * random.rand(*values.shape[1:]) - 1  # the range of keypoints and of normalised vectors
                holder[key] = values.lerp(noise, shares[:, None]).view_as(holder[key])
                price = price + self.weight * (1 - shares).sum() / random.batch_size
        return price
