"""Estimates with 95% intervals, and paired comparisons."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Protocol

import numpy as np

Z_95 = 1.959964
T_95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # Student's t, by degrees of freedom
RESAMPLES = 4000
SIGNIFICANCE = 0.05


class Result(Protocol):
    seed: int
    score: float
    success: bool


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float
    """Both are NaN where one sample gives no interval."""

    def as_json(self) -> dict[str, float | None]:
        return {name: None if math.isnan(value) else value for name, value in asdict(self).items()}

    def describe(self, style: str) -> str:
        if math.isnan(self.low):
            return f"{self.mean:{style}} (from one episode)"
        return f"{self.mean:{style}} (95% interval {self.low:{style}} to {self.high:{style}})"


@dataclass(frozen=True)
class Difference:
    """The first policy's result less the second's."""

    estimate: Estimate
    p_value: float

    def describe(self, style: str) -> str:
        better = "first" if self.estimate.mean > 0 else "second"
        verdict = f"the {better} is better" if self.p_value < SIGNIFICANCE else "within noise"
        return f"{self.estimate.describe(style)}, p = {self.p_value:.2g}: {verdict}"


def success_rate(successes: Sequence[bool]) -> Estimate:
    """Wilson's interval, which stays honest at 0% and 100%."""
    n, rate = len(successes), float(np.mean(successes))
    center = (rate + Z_95**2 / (2 * n)) / (1 + Z_95**2 / n)
    margin = Z_95 * math.sqrt(rate * (1 - rate) / n + Z_95**2 / (4 * n**2)) / (1 + Z_95**2 / n)
    return Estimate(rate, max(0.0, min(rate, center - margin)), min(1.0, max(rate, center + margin)))


def bootstrap_mean(values: Sequence[float]) -> Estimate:
    """A percentile bootstrap, since scores pile up at 1 with a long tail below."""
    random, sample = np.random.default_rng(0), np.asarray(values, dtype=float)
    low, high = np.quantile([random.choice(sample, len(sample)).mean() for _ in range(RESAMPLES)], [0.025, 0.975])
    return Estimate(float(sample.mean()), float(low), float(high))


def student_mean(values: np.ndarray, least: float = -math.inf) -> Estimate | None:
    """Of those that are not NaN. With the few episodes that a run holds out, a bootstrap would be far too narrow."""
    sample = values[~np.isnan(values)]
    if not len(sample):
        return None
    mean, degrees, margin = float(sample.mean()), len(sample) - 1, math.nan
    if degrees:
        quantile = T_95.get(degrees, Z_95 + 2.4 / degrees + 3 / degrees**2)
        margin = quantile * float(sample.std(ddof=1)) / math.sqrt(len(sample))
    return Estimate(mean, float(np.maximum(mean - margin, least)), mean + margin)


def ratio_of_means(values: np.ndarray, others: np.ndarray) -> Estimate | None:
    """Of the pairs without a NaN, with an interval by the delta method. None if `others` are 0."""
    values, others = (each[~np.isnan(values + others)] for each in (values, others))
    if not others.any():
        return None
    ratio = values.mean() / others.mean()
    return student_mean(ratio + (values - ratio * others) / others.mean())


def paired_p_value(differences: Sequence[float]) -> float:
    """How often swapping the two sides of each pair at random gives a mean difference this large.

    For successes this is McNemar's exact test, by simulation.
    """
    random, sample = np.random.default_rng(0), np.asarray(differences, dtype=float)
    swapped = np.array([random.choice([-1.0, 1.0], len(sample)) @ sample for _ in range(RESAMPLES)])
    return float((1 + np.sum(np.abs(swapped) >= abs(sample.sum()) - 1e-12)) / (1 + RESAMPLES))


def compare(first: Sequence[Result], second: Sequence[Result]) -> dict[str, Difference]:
    """Whether two policies differ by more than noise, on the same seeds."""
    if [episode.seed for episode in first] != [episode.seed for episode in second]:
        raise ValueError("A paired comparison needs the same seeds on both sides.")
    pairs = list(zip(first, second, strict=True))
    differences = {
        "score": [a.score - b.score for a, b in pairs],
        "success": [float(a.success - b.success) for a, b in pairs],
    }
    return {name: Difference(bootstrap_mean(values), paired_p_value(values)) for name, values in differences.items()}
