"""Whether two policies differ by more than noise, on the same seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

from diffpolicy.evaluation.rollout import Episode
from diffpolicy.evaluation.statistics import Estimate, bootstrap_mean, paired_p_value

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Difference:
    """The first policy's result less the second's."""

    estimate: Estimate
    p_value: float

    def describe(self, style: str) -> str:
        better = "first" if self.estimate.mean > 0 else "second"
        verdict = f"the {better} is better" if self.p_value < SIGNIFICANCE else "within noise"
        return f"{self.estimate.describe(style)}, p = {self.p_value:.2g}: {verdict}"


def compare(first: Sequence[Episode], second: Sequence[Episode]) -> dict[str, Difference]:
    if [episode.seed for episode in first] != [episode.seed for episode in second]:
        raise ValueError("A paired comparison needs the same seeds on both sides.")
    pairs = list(zip(first, second, strict=True))
    differences = {
        "score": [a.score - b.score for a, b in pairs],
        "success": [float(a.success - b.success) for a, b in pairs],
    }
    return {name: Difference(bootstrap_mean(values), paired_p_value(values)) for name, values in differences.items()}
