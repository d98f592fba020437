"""The latest observations and commands of one episode."""

from collections import defaultdict, deque

import numpy as np
import torch
from torch import Tensor

from diffpolicy.core import pad_axes
from diffpolicy.data.windows import PREVIOUS_ACTION, Observations
from diffpolicy.policy.spec import PolicySpec


class History:
    def __init__(self, spec: PolicySpec) -> None:
        self.steps, self._keeps_commands = spec.policy.n_obs_steps, spec.takes_commands
        self._values: dict[str, deque[Tensor]] = defaultdict(lambda: deque(maxlen=self.steps))
        self.commands = np.full((self.steps, spec.action_dim), np.nan, np.float32)
        """The command sent just before each observation. NaN where there was none."""

    def push(self, observation: Observations) -> None:
        for key, values in observation.items():
            self._values[key].append(values)

    def push_commands(self, actions: np.ndarray) -> None:
        """(N,A), in the order that they were sent."""
        self.commands = np.concatenate([self.commands, actions], dtype=np.float32)[-self.steps :]

    def forget_observations(self) -> None:
        self._values.clear()

    def window(self) -> Observations:
        """(1, steps, ...). As in training, the first observation stands in for those before it."""
        window = {PREVIOUS_ACTION: torch.tensor(self.commands)[None]} if self._keeps_commands else {}
        for key, values in self._values.items():
            stacked, missing = torch.stack(list(values))[None], self.steps - len(values)
            window[key] = pad_axes(stacked, {1: (missing, 0)}, mode="replicate") if missing else stacked
        return window
