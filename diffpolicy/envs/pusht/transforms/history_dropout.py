from typing import Annotated

import torch
from pydantic import Field

from diffpolicy.data.windows import Batch
from diffpolicy.policy.transforms.transform import Transform, row_chooser
from diffpolicy.registry import TRANSFORMS


@TRANSFORMS.register("history_dropout")
class HistoryDropout(Transform):
    """Shows some training samples their newest observation at every step, as if from a standstill.

    Demonstrators seldom stop, so a policy that has come to rest is otherwise in a state it never saw.
    """

    def __init__(self, probability: Annotated[float, Field(ge=0, le=1)]) -> None:
        self.probability = probability

    def augment(self, batch: Batch, generator: torch.Generator) -> Batch:
        choose = row_chooser(batch, self.probability, generator)
        return batch.map_obs(lambda values: choose(values[:, -1:], values))
