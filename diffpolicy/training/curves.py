"""Plots of a run's progress."""

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullFormatter

from diffpolicy.training.metrics import MetricsLog
from diffpolicy.utils.files import staged

PANELS = {
    "Loss": ("loss", "val_loss"),
    "Held-out actions": ("action_error", "hold_still_error"),
    "Rollouts": ("score", "success"),
}


class PlainLogFormatter(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def draw_curves(metrics: MetricsLog) -> None:
    """Write `curves.png` beside the log."""
    panels = {title: names for title, names in PANELS.items() if metrics.series(names[0])}
    figure = Figure(figsize=(5 * len(panels), 3.5), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name in names:
            if series := metrics.series(name):
                axes.plot(list(series), list(series.values()), marker="o" if len(series) < 30 else "", label=name)
        axes.set(title=title, xlabel="step", **({"ylim": (-0.03, 1.03)} if title == "Rollouts" else {"yscale": "log"}))
        axes.yaxis.set_major_formatter("{x:g}")  # typesetting powers of ten takes longer than all the rest
        axes.yaxis.set_minor_formatter(PlainLogFormatter() if title != "Rollouts" else NullFormatter())
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend()
    with staged(metrics.path.with_name("curves.png")) as draft:
        figure.savefig(draft, dpi=110)
