"""The latest observations of one episode."""

from collections import deque

import torch

from diffpolicy.core import pad_axes
from diffpolicy.data.windows import Observations


class History:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._moments: deque[Observations] = deque(maxlen=steps)

    def push(self, moment: Observations) -> None:
        self._moments.append(moment)

    def window(self) -> Observations:
        """(1, steps, ...). As in training, the first observation stands in for those before it."""
        missing = {1: (self.steps - len(self._moments), 0)}
        return {
            key: pad_axes(torch.stack([moment[key] for moment in self._moments])[None], missing, mode="replicate")
            for key in self._moments[0]
        }
