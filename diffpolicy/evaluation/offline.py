"""Compares sampled actions with recorded ones on held-out episodes, for robots that have no simulator.

Axes: W windows, S steps from the newest observation to the end of the horizon, A action.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shlex import quote

import numpy as np
import torch
from torch import Tensor

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.profile import column_names
from diffpolicy.data.windows import PREVIOUS_ACTION, Windows
from diffpolicy.evaluation.offline_plots import Errors, Trace, draw_report
from diffpolicy.policy import Policy
from diffpolicy.utils.console import progress, warn
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import write_json
from diffpolicy.utils.random import new_generator

FORMAT_VERSION = 1
MAX_WINDOWS = 1024
MAX_TRACED_CHUNKS = 100
WINDOWS_AT_ONCE = 32
TRACKING = 0.3  # of the actions' own spread: an observation this close to them is what they command


@dataclass(frozen=True)
class OfflineReport:
    """Mean absolute errors in the robot's units. Totals are over the steps that the policy executes."""

    policy: Errors
    hold_still: Errors
    """Of repeating the last action before the chunk."""
    labels: Sequence[str]

    def summary(self) -> dict[str, float]:
        return {"action_error": self.policy.total, "hold_still_error": self.hold_still.total}

    def describe(self) -> str:
        width = max(map(len, [*self.labels, "All columns"]))
        rows = [*zip(self.labels, self.policy.by_column, self.hold_still.by_column, strict=True)]
        rows.append(("All columns", self.policy.total, self.hold_still.total))
        lines = [f"{label:{width}}  {ours:10.4g}  {still:10.4g}" for label, ours, still in rows]
        return "\n".join([f"{'Mean error':{width}}  {'policy':>10}  {'hold still':>10}", *lines])


def evaluate_offline(policy: Policy, dataset: Dataset, windows: Windows, folder: Path) -> OfflineReport:
    """Write `offline.json` and `report.png`. Every call takes the same windows and the same noise."""
    labels = column_names(dataset.source, dataset.action_keys)
    chosen = torch.arange(min(len(windows), MAX_WINDOWS)) * len(windows) // min(len(windows), MAX_WINDOWS)
    traced = torch.arange(0, windows.counts[0], policy.n_action_steps)[:MAX_TRACED_CHUNKS]
    predicted_WSA, recorded_WSA, mask_WS = _sample(policy, windows, torch.cat([chosen, traced]))
    require(predicted_WSA.isfinite().all(), "The policy gave a non-finite action. Use an earlier checkpoint.")
    count, steps = len(chosen), policy.n_action_steps
    errors = partial(_errors, recorded=recorded_WSA[:count], action_mask=mask_WS[:count], executed=steps)
    last = windows.previous_actions(chosen)[:, -1:]
    report = OfflineReport(
        errors(predicted_WSA[:count]), errors(last.where(~last.isnan(), recorded_WSA[:count, :1])), labels
    )

    content = {"columns": list(labels), "policy": report.policy._asdict(), "hold_still": report.hold_still._asdict()}
    write_json(folder / "offline.json", {"format_version": FORMAT_VERSION, **report.summary(), **content})
    shown = (v[count:, :steps].where(mask_WS[count:, :steps, None], math.nan) for v in (predicted_WSA, recorded_WSA))
    trace = Trace(*(values.numpy() for values in shown))
    draw_report(folder / "report.png", report.policy, report.hold_still, trace, labels)
    if report.policy.by_step[-1] > report.hold_still.by_step[-1]:
        warn(f"Here the policy errs more than holding still would, even far ahead. {_remedy(policy, windows)}")
    return report


@torch.inference_mode()
def _sample(policy: Policy, windows: Windows, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sampled and recorded actions (W,S,A), and which steps (W,S) lie inside their episode."""
    parts, now = [], policy.n_obs_steps - 1
    with progress("Sampling actions", len(indices)) as advance:
        for some in indices.split(WINDOWS_AT_ONCE):
            batch = windows.batch(some)
            draw = partial(policy.draw_noise, [new_generator(index) for index in some.tolist()])
            sampled = policy.sample_actions(
                policy.encode_obs(batch.obs | {PREVIOUS_ACTION: windows.previous_actions(some)}), draw(), draw
            ).cpu()
            steps = slice(now, now + sampled.shape[1])
            parts.append((sampled, batch.actions[:, steps], batch.action_mask[:, steps]))
            advance(len(some))
    sampled, recorded, action_mask = (torch.cat(part) for part in zip(*parts, strict=True))
    return sampled, recorded, action_mask


def _remedy(policy: Policy, windows: Windows) -> str:
    remedy, actions = "It needs more demonstrations or more steps.", windows.actions
    if any(policy.spec.transforms.values()):
        return remedy
    for key in policy.spec.vectors:
        values = windows.observed[key].table.gather(torch.arange(len(actions)))
        if values.shape == actions.shape and (values - actions).abs().mean() < TRACKING * actions.std(0).mean():
            setting = quote(f"+transforms.relative={{name:relative_actions,anchor:{json.dumps(key)}}}")
            return f"{remedy} The actions stay close to '{key}', so offsets from it take less data: {setting}"
    return remedy


def _errors(predicted: Tensor, recorded: Tensor, action_mask: Tensor, executed: int) -> Errors:
    sums_SA = ((predicted - recorded).abs().double() * action_mask[..., None]).sum(0).numpy()
    counts_S = action_mask.sum(0).numpy()
    by_column = sums_SA[:executed].sum(0) / counts_S[:executed].sum()
    table = sums_SA[counts_S > 0] / counts_S[counts_S > 0, None]  # episodes may be shorter than the horizon
    return Errors(float(np.mean(by_column)), by_column.tolist(), table.mean(1).tolist(), table.tolist())
