"""The latest observations of one episode."""

from collections import defaultdict, deque

import torch
from torch import Tensor

from diffpolicy.core import pad_axes
from diffpolicy.data.windows import Observations


class History:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._values: dict[str, deque[Tensor]] = defaultdict(lambda: deque(maxlen=steps))

    def push(self, observation: Observations) -> None:
        for key, values in observation.items():
            self._values[key].append(values)

    def window(self) -> Observations:
        """(1, steps, ...). As in training, the first observation stands in for those before it."""
        window = {}
        for key, values in self._values.items():
            stacked, missing = torch.stack(list(values))[None], self.steps - len(values)
            window[key] = pad_axes(stacked, {1: (missing, 0)}, mode="replicate") if missing else stacked
        return window
