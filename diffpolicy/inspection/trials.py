"""The success rate of recorded rollouts, and whether two sets of them differ by more than noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffpolicy.data.outcomes import flags_by_episode, success_key
from diffpolicy.data.source import EpisodeSource, episode_numbers
from diffpolicy.data.split import positions_of
from diffpolicy.evaluation.statistics import SIGNIFICANCE, Difference, Estimate, success_rate
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.text import counted

INTERVENTION = "intervention"


@dataclass(frozen=True)
class Trials:
    successes: list[bool]
    """Of the episodes whose outcome is known."""
    unmarked: int
    interventions: list[np.ndarray]
    """For each episode that says, the frames at which a person had taken over."""

    def facts(self) -> dict[str, str]:
        facts = {}
        if self.successes:
            rate = f"{sum(self.successes)} of {len(self.successes)}: {success_rate(self.successes).describe('.1%')}"
            facts["Success"] = rate + f"; {counted(self.unmarked, 'episode')} without an outcome" * bool(self.unmarked)
        if helped := sum(bool(frames.any()) for frames in self.interventions):
            facts["Takeovers"] = f"in {counted(helped, 'episode')}, for {self._intervention_share:.1%} of the frames"
        return facts

    def as_json(self) -> dict[str, Any]:
        rate = success_rate(self.successes) if self.successes else None
        return {
            "episodes": len(self.successes),
            "successes": sum(self.successes),
            "success_rate": rate and rate.mean,
            "success_interval": rate and [rate.low, rate.high],
            "intervention_share": self._intervention_share,
        }

    @property
    def _intervention_share(self) -> float:
        return float(np.concatenate(self.interventions).mean()) if self.interventions else 0.0


def read_trials(source: EpisodeSource, succeeded: Sequence[int] | None = None) -> Trials | None:
    """`succeeded` gives the outcomes in place of the data: those episodes, by number, and no others."""
    episodes = range(len(source.episode_lengths))
    if succeeded is not None:
        positions = positions_of(episode_numbers(source), list(succeeded), "--successes")
        successes = [episode in positions for episode in episodes]
    else:
        successes = [bool(frames.any()) for frames in flags_by_episode(source, success_key(source)).values()]
    interventions = list(flags_by_episode(source, INTERVENTION).values())
    return Trials(successes, len(episodes) - len(successes), interventions) if successes or interventions else None


def compare(first: Trials | None, second: Trials | None) -> Difference:
    """Of independent trials: Newcombe's interval, and Fisher's exact test."""
    if not (first and first.successes and second and second.successes):
        raise UserError("To compare, both datasets need outcomes. Give them with --successes and --compare-successes.")
    one, other = success_rate(first.successes), success_rate(second.successes)
    mean = one.mean - other.mean
    below = math.hypot(one.mean - one.low, other.high - other.mean)
    above = math.hypot(one.high - one.mean, other.mean - other.low)
    return Difference(Estimate(mean, mean - below, mean + above), _fisher(first.successes, second.successes))


def _fisher(first: Sequence[bool], second: Sequence[bool]) -> float:
    """The chance of any way to share the successes out that is as unlikely as this one."""
    total = sum(first) + sum(second)
    ways = [math.comb(len(first), count) * math.comb(len(second), total - count) for count in range(total + 1)]
    return sum(each for each in ways if each <= ways[sum(first)]) / sum(ways)


@dataclass(frozen=True)
class SequentialTest:
    """Compares two policies pair of trials by pair, and stays valid however often one looks.

    If the policies are equally good, each is as likely as the other to win a pair that only one succeeds in. The
    likelihood of the wins under a uniform prior on that chance, over their likelihood at one half, is then a martingale
    (Robbins, 1970). By Ville's inequality, the chance that it ever reaches 1 / p is at most p.
    """

    pairs: int
    """Up to the one that decided it, if any did."""
    wins: tuple[int, int]
    """Of the first policy and of the second."""

    @property
    def better(self) -> str | None:
        count = sum(self.wins)
        likelihood_ratio = 2**count / ((count + 1) * math.comb(count, self.wins[0]))
        if likelihood_ratio < 1 / SIGNIFICANCE:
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
