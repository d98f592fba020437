"""Success against the episodes used."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from diffpolicy.training.metrics import MetricsLog
from diffpolicy.utils.files import staged


def draw_progress(metrics: MetricsLog, result: dict[str, Any]) -> Path:
    """`result` is empty until the comparison is done. A round's policy has learnt from the rounds before it."""
    used, successes = [0, *metrics.series("episodes").values()], list(metrics.series("success").values())
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(used[: len(successes)], successes, marker="o", label="while collecting")
    if "success_rate" in result:
        axes.axhline(result["source_success_rate"], color="grey", linestyle="--", label="source, development seeds")
        axes.plot(used[-1], result["success_rate"], "*", markersize=14, label="improved, development seeds")
    axes.set(xlabel="episodes learnt from", ylabel="success", ylim=(-0.03, 1.03))
    axes.grid(alpha=0.3)
    axes.legend()
    with staged(path := metrics.path.with_name("curves.png")) as draft:
        figure.savefig(draft, dpi=110)
    return path
