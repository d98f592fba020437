"""Whether a robot's trials show that the policies which `improve` made are better than the one it began with."""

import math
from dataclasses import dataclass, field

import numpy as np

from diffpolicy.evaluation.statistics import RESAMPLES, SIGNIFICANCE

MIN_TRIALS = 10  # of a candidate itself
Z_SIGNIFICANCE, Z_POWER = 1.645, 0.842  # one-sided 5%, and 80%
MIN_GAIN = 0.1  # a smaller one would take more trials than anyone runs


@dataclass
class Evidence:
    """The outcomes of trials that did not explore, and that the policy which ran them had not learnt from."""

    outcomes: list[list[bool]] = field(default_factory=lambda: [[]])
    """Of the policy that the first improvement began with, and then of each candidate that was tried."""
    adopted: int = 0
    """Which of them is the run's policy."""

    def add(self, of_policy: list[bool], of_candidate: list[bool]) -> bool:
        """Returns whether the candidate takes the policy's place."""
        self.outcomes[self.adopted] += of_policy
        self.outcomes += [list(of_candidate)] * bool(of_candidate)
        if len(of_candidate) < MIN_TRIALS or not self.outcomes[0] or self.p_value >= SIGNIFICANCE:
            return False
        if is_ahead := bool(np.mean(of_candidate) >= np.mean(self.outcomes[self.adopted])):
            self.adopted = len(self.outcomes) - 1
        return is_ahead

    @property
    def p_value(self) -> float:
        """How often success would rise so steeply from one policy to the next, if all were alike.

        One round has too few trials to tell. This is Cochran and Armitage's trend test, one-sided, by permutation.
        """
        places = np.repeat(np.arange(len(self.outcomes)), [len(each) for each in self.outcomes])
        successes = np.array([success for each in self.outcomes for success in each])
        shuffled = np.random.default_rng(0).permuted(np.tile(successes, (RESAMPLES, 1)), axis=1)
        return float((1 + np.sum(shuffled @ places >= successes @ places)) / (1 + RESAMPLES))

    def more_trials(self) -> tuple[int, int]:
        """Of the first policy and of a new candidate, that would probably show it to have half the failures."""
        first = self.outcomes[0]
        before = (sum(first) + 1) / (len(first) + 2)
        gain = max((1 - before) / 2, MIN_GAIN)
        middle = min(before + gain / 2, 1 - gain / 2)
        each = math.ceil(2 * middle * (1 - middle) * ((Z_SIGNIFICANCE + Z_POWER) / gain) ** 2)
        return (0, 2 * MIN_TRIALS) if self.adopted else (max(each - len(first), 0), each)
