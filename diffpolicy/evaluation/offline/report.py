"""Runs an offline evaluation, and writes `offline.json` and `report.png`. Axes: W windows, S steps, A action."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.windows import Windows
from diffpolicy.evaluation.offline import chunks, lag_model
from diffpolicy.evaluation.offline.chunks import Recorded
from diffpolicy.evaluation.offline.findings import EARLY_STEPS, OfflineReport, Pair
from diffpolicy.evaluation.offline.plots import Trace, draw_report
from diffpolicy.policy import Policy
from diffpolicy.utils.files import write_json

FORMAT_VERSION = 1
MAX_TRACED_CHUNKS, MAX_SHUFFLED_WINDOWS = 100, 256


def action_errors(policy: Policy, dataset: Dataset, windows: Windows) -> dict[str, float]:
    """The report's `summary` alone, which is much quicker."""
    recorded = Recorded(policy, dataset, windows)
    ours, still = chunks.predicted(recorded), chunks.holding_still(recorded)
    return {"action_error": recorded.errors(ours).total, "hold_still_error": recorded.errors(still).total}


def evaluate_offline(policy: Policy, dataset: Dataset, windows: Windows, folder: Path) -> OfflineReport:
    """Every call takes the same windows and the same noise."""
    recorded, executed = Recorded(policy, dataset, windows), policy.n_action_steps
    ours = chunks.predicted(recorded)
    contenders = {"policy": ours, "hold_still": chunks.holding_still(recorded), "coast": chunks.coasting(recorded)}
    contenders["average_plan"] = chunks.average_plan(recorded)
    if (neighbours := chunks.nearest_neighbours(recorded)) is not None:
        contenders["nearest_neighbours"] = neighbours
    replay, replayed = lag_model.replay(policy, dataset, windows) or (None, None)
    report = OfflineReport(
        labels=[column.name for column in dataset.profile.robot.columns],
        errors={name: recorded.errors(each) for name, each in contenders.items()},
        early_errors={name: recorded.error(each, EARLY_STEPS) for name, each in contenders.items()},
        by_episode={
            dataset.source.label(windows.episodes[episode]): recorded.error(
                ours, executed, recorded.episodes == episode
            )
            for episode in recorded.episodes.unique().tolist()
        },
        roughness=Pair(_roughness(recorded, ours), _roughness(recorded, recorded.actions)),
        first_jump=Pair(_first_jump(recorded, ours), _first_jump(recorded, recorded.actions)),
        importance=_importance(Recorded(policy, dataset, windows, recorded.indices[:MAX_SHUFFLED_WINDOWS]), ours),
        replay=replay,
    )
    write_json(folder / "offline.json", {"format_version": FORMAT_VERSION, **report.as_json()})
    draw_report(folder / "report.png", report, _trace(policy, dataset, windows, replayed))
    return report


def _trace(policy: Policy, dataset: Dataset, windows: Windows, replayed: np.ndarray | None) -> Trace:
    """Of the first episode."""
    executed = policy.n_action_steps
    first = Recorded(policy, dataset, windows, torch.arange(0, windows.counts[0], executed)[:MAX_TRACED_CHUNKS])

    def shown(chunks_WSA: Tensor) -> np.ndarray:
        return chunks_WSA.where(first.mask[..., None], math.nan)[:, :executed].numpy()

    return Trace(shown(chunks.predicted(first)), shown(first.actions), replayed)


def _roughness(recorded: Recorded, chunks_WSA: Tensor) -> float:
    steps = max(recorded.policy.n_action_steps, 3)
    bends = recorded.distance(chunks_WSA[:, :steps].diff(n=2, dim=1))[recorded.mask[:, 2:steps]]
    return float(bends.mean()) if len(bends) else 0.0


def _first_jump(recorded: Recorded, chunks_WSA: Tensor) -> float:
    return float(recorded.distance(chunks_WSA[:, 0] - recorded.previous[:, 1]).mean())


def _importance(recorded: Recorded, chunks_WSA: Tensor) -> dict[str, float]:
    """`chunks_WSA` starts with the policy's chunks for these windows."""
    error = recorded.error(chunks_WSA[: len(recorded.indices)])
    keys = recorded.policy.spec.observations
    return {key: recorded.error(chunks.predicted(recorded, shuffled=key)) / error if error else 1.0 for key in keys}
