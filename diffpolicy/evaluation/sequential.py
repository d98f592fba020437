"""Compares two policies pair of trials by pair, with a test that stays valid however often one looks.

If the policies are equally good, each is as likely as the other to win a pair that only one succeeds in. The likelihood
of the wins under a uniform prior on that chance, over their likelihood at one half, is then a martingale (Robbins,
1970). By Ville's inequality, the chance that it ever reaches 1 / p is at most p.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from diffpolicy.evaluation.statistics import SIGNIFICANCE
from diffpolicy.utils.text import counted


@dataclass(frozen=True)
class SequentialTest:
    pairs: int
    """Up to the one that decided it, if any did."""
    wins: tuple[int, int]
    """Of the first policy and of the second."""

    @property
    def evidence(self) -> float:
        count = sum(self.wins)
        return 2**count / ((count + 1) * math.comb(count, self.wins[0]))

    @property
    def better(self) -> str | None:
        if self.evidence < 1 / SIGNIFICANCE:
            return None
        return "first" if self.wins[0] > self.wins[1] else "second"

    def describe(self) -> str:
        tally = f"{self.wins[0]} to {self.wins[1]} after {counted(self.pairs, 'pair')}"
        if self.better:
            return f"{tally}: the {self.better} is better, so you can stop"
        more, (ahead, behind) = 1, sorted(self.wins, reverse=True)
        while not SequentialTest(0, (ahead + more, behind)).better:
            more += 1
        return f"{tally}: neither is better yet, and at least {counted(more, 'more pair')} would be needed"


def sequential_test(first: Sequence[bool], second: Sequence[bool]) -> SequentialTest:
    """Of each policy's successes, in the order of the trials. One without a partner waits for it."""
    test = SequentialTest(0, (0, 0))
    for one, other in zip(first, second, strict=False):
        test = SequentialTest(test.pairs + 1, (test.wins[0] + (one > other), test.wins[1] + (other > one)))
        if test.better:
            break
    return test
