"""Runs an offline evaluation or compares two, and writes the JSON and the plots. Axes: W windows, S steps, A action."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.windows import Windows
from diffpolicy.evaluation.offline.chunks import PHASES, Errors, Recorded, predicted
from diffpolicy.evaluation.offline.findings import (
    Evidence,
    Finding,
    findings,
    gripper_travel,
    progress_from_start,
    with_another_scene,
)
from diffpolicy.evaluation.offline.plots import Breakdown, draw_comparison, draw_report
from diffpolicy.evaluation.statistics import student_mean
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import windows_for
from diffpolicy.utils.files import write_json
from diffpolicy.utils.text import counted, listed, printable

FORMAT_VERSION, COMPARISON_VERSION = 2, 1
MAX_TRACED_CHUNKS = 100
TRAINING_EPISODES, MAX_TRAINING_EPISODES = 8, 32
MIN_EPISODES, MIN_TASK_EPISODES = 3, 2


@dataclass(frozen=True)
class OfflineReport:
    evidence: Evidence
    episodes: list[str]
    tasks: np.ndarray
    """Each episode's sentence."""
    findings: list[Finding]
    task_findings: dict[str, list[Finding]]
    """Empty unless the dataset has several tasks."""

    def summary(self) -> dict[str, float]:
        return _summary(self.evidence.errors, self.evidence.steps)

    def verdict(self) -> str:
        if names := dict.fromkeys(each.name for _, each in self._placed_findings()):
            return f"Not ready for the robot: {', '.join(names)}."
        return "No fault was found. Some policies that fail have none, so only a careful trial on the robot can tell."

    def breakdown(self, errors: Callable[..., np.ndarray] | None = None) -> Breakdown:
        """Of `errors`, which takes the last two arguments of `Errors.by_episode`; by default, the policy's."""
        least = -math.inf if errors else 0  # a difference may be negative, but an error cannot
        errors = errors or partial(self.evidence.errors["policy"].by_episode, self.evidence.steps)
        labels, total = self.evidence.labels, errors()
        groups = {
            "by_column": {label: errors(weights=row) for label, row in zip(labels, np.eye(len(labels)), strict=True)},
            "by_phase": {name: errors(phase=phase) for phase, name in enumerate(PHASES)},
            "by_task": {task: total[self.tasks == task] for task in self.task_findings},
            "by_episode": dict(zip(self.episodes, total[:, None], strict=True)),
        }
        return {
            name: {label: estimate for label, values in group.items() if (estimate := student_mean(values, least))}
            for name, group in groups.items()
            if group
        }

    def describe(self) -> str:
        breakdown, lines = self.breakdown(), [*self._error_table(), ""]
        worst = sorted(breakdown["by_episode"].items(), key=lambda item: -item[1].mean)
        lines.append(f"Episodes  worst first: {listed([f'{label} ({error.mean:.3g})' for label, error in worst])}")
        lines += [*_describe_groups(breakdown, ".3g"), f"\nVerdict   {self.verdict()}"]
        for task, each in self._placed_findings():
            lines += [f"  {each.name}{task}: {each.evidence}", f"    {each.remedy}"]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        breakdown, content = self.breakdown(), {}
        for name, errors in self.evidence.errors.items():
            by_column, table = errors.by_column(self.evidence.steps), errors.by_step_and_column()
            values = {"total": by_column.mean(), "by_column": by_column, "by_step": table.mean(1)}
            content[name] = {key: each.tolist() for key, each in (values | {"by_step_and_column": table}).items()}
        return {
            "ready": False,  # too many policies without a finding fail for recordings to vouch for any
            "verdict": self.verdict(),
            "findings": _plain(self.findings),
            **self.summary(),
            "columns": self.evidence.labels,
            **content,
            "by_episode": {label: error.mean for label, error in breakdown["by_episode"].items()},
            "by_phase": {name: error.as_json() for name, error in breakdown["by_phase"].items()},
            "by_task": {
                task: breakdown["by_task"][task].as_json() | {"findings": _plain(own)}
                for task, own in self.task_findings.items()
            },
        }

    def _placed_findings(self) -> list[tuple[str, Finding]]:
        """The whole policy's, and then those that only a task has."""
        known, by_task = {each.name for each in self.findings}, self.task_findings.items()
        rest = [(f" in {task[:80]!r}", each) for task, own in by_task for each in own if each.name not in known]
        return [("", each) for each in self.findings] + rest

    def _error_table(self) -> Iterator[str]:
        table = np.column_stack([each.by_column(self.evidence.steps) for each in self.evidence.errors.values()])
        rows = [*zip(self.evidence.labels, table, strict=True), ("All columns", table.mean(0))]
        width = max(len(label) for label, _ in rows)
        yield f"{'Mean error':{width}}" + "".join(f"  {name.replace('_', ' '):>12}" for name in self.evidence.errors)
        for label, values in rows:
            yield f"{label:{width}}" + "".join(f"  {value:12.4g}" for value in values)


def _describe_groups(breakdown: Breakdown, style: str) -> Iterator[str]:
    for name, heading in {"by_phase": "Phase", "by_task": "Task"}.items():
        for label, estimate in breakdown.get(name, {}).items():
            yield f"{heading:10}{printable(label[:80])}: {estimate.describe(style)}"


def action_errors(policy: Policy, dataset: Dataset, windows: Windows) -> dict[str, float]:
    """The report's `summary` alone, which is much quicker."""
    recorded = Recorded(policy, dataset, windows)
    return _summary(_errors(recorded, *predicted(recorded)), policy.n_action_steps)


def training_sample(policy: Policy, dataset: Dataset, episodes: Sequence[int]) -> Windows | None:
    """A few of the `episodes` that the policy trained on, evenly from each task."""
    tasks, chosen = _tasks(dataset, episodes), []
    for task in (names := np.unique(tasks)[:MAX_TRAINING_EPISODES]):
        own = np.asarray(episodes)[tasks == task]
        chosen += own[:: math.ceil(len(own) / math.ceil(TRAINING_EPISODES / len(names)))].tolist()
    return windows_for(policy, dataset, sorted(chosen), dataset.cache_dir, with_labels=False) if chosen else None


def evaluate_offline(
    policy: Policy, dataset: Dataset, windows: Windows, folder: Path, trained: Windows | None = None, seen: int = 0
) -> OfflineReport:
    """Every call takes the same windows and the same noise. The policy trained on `seen` of their episodes."""
    recorded, own = Recorded(policy, dataset, windows), trained and Recorded(policy, dataset, trained)
    ours, average = predicted(recorded)
    actions = np.concatenate([each.actions for each in dataset.profile.trajectories])
    evidence = Evidence(
        labels=[column.name for column in dataset.profile.robot.columns],
        spreads=actions.std(0) * [column.kind != "constant" for column in dataset.profile.robot.columns],
        steps=policy.n_action_steps,
        errors=_errors(recorded, ours, average),
        training_errors=_errors(own, *predicted(own)) if own else {},
        scene=with_another_scene(recorded),
        grippers=gripper_travel(recorded, ours),
        starts=progress_from_start(recorded),
    )
    tasks, own_tasks = _tasks(dataset, recorded.episodes), _tasks(dataset, own.episodes if own else [])
    found, by_task = findings(evidence, np.full(len(tasks), True), np.full(len(own_tasks), True)), {}
    for task in np.unique(tasks).tolist() if len({*tasks, *own_tasks}) > 1 else ():
        has_enough = (tasks == task).sum() >= MIN_TASK_EPISODES
        by_task[task] = findings(evidence, tasks == task, own_tasks == task) if has_enough else []
    if seen or len(tasks) < MIN_EPISODES:
        text = f"This rests on {counted(len(tasks), 'episode')}" + (f", and it trained on {seen}." if seen else ".")
        found.append(Finding("unproven", text, None, f"Give {MIN_EPISODES} or more new ones with data.path=PATH."))
    report = OfflineReport(evidence, [dataset.source.label(each) for each in recorded.episodes], tasks, found, by_task)
    write_json(folder / "offline.json", {"format_version": FORMAT_VERSION, **report.as_json()})
    trace = _first_episode(policy, dataset, windows)
    draw_report(folder / "report.png", report.verdict(), evidence, report.breakdown(), *trace)
    return report


def _errors(recorded: Recorded, ours: torch.Tensor, average: torch.Tensor) -> dict[str, Errors]:
    chunks = {"policy": ours, "hold_still": recorded.previous, "average_plan": average}
    return {name: recorded.errors(each) for name, each in chunks.items()}


def _summary(errors: dict[str, Errors], steps: int) -> dict[str, float]:
    ours, still = (float(errors[name].by_column(steps).mean()) for name in ("policy", "hold_still"))
    return {"action_error": ours, "hold_still_error": still}


def _tasks(dataset: Dataset, episodes: Sequence[int]) -> np.ndarray:
    """The sentence that each begins with, whether or not the policy reads it. Empty where there is none."""
    source = dataset.source
    key = next((k for k in (*dataset.obs_keys, "task") if k in source.keys and source.keys[k].kind == "text"), "")
    lacking = source.gaps.get(key, ())
    return np.array([source.read(key, e, 0, 1)[0] if key and e not in lacking else "" for e in episodes])


def _first_episode(policy: Policy, dataset: Dataset, windows: Windows) -> list[np.ndarray]:
    """Its predicted and its recorded actions, in consecutive chunks: (chunks, steps, A), NaN past its end."""
    executed = policy.n_action_steps
    first = Recorded(policy, dataset, windows, torch.arange(0, windows.counts[0], executed)[:MAX_TRACED_CHUNKS])
    shown = (each.where(first.mask[..., None], math.nan) for each in (predicted(first)[0], first.actions))
    return [each[:, :executed].numpy() for each in shown]


def _plain(found: list[Finding]) -> list[dict[str, Any]]:
    return [each._asdict() | {"estimate": each.estimate and each.estimate.as_json()} for each in found]


def compare_offline(first: OfflineReport, second: OfflineReport, folder: Path) -> str:
    """Over the steps that both execute, since later ones always err more. Returns its summary."""
    steps = min(first.evidence.steps, second.evidence.steps)

    def differences(**part: Any) -> np.ndarray:
        ours, theirs = (each.evidence.errors["policy"].by_episode(steps, **part) for each in (first, second))
        return ours - theirs

    total, breakdown = student_mean(differences()), first.breakdown(differences)
    assert total
    lower = "first" if total.high < 0 else "second" if total.low > 0 else None
    content = {"action_error": {"estimate": total.as_json(), "lower": lower}, "steps": steps}
    groups = {name: {label: each.as_json() for label, each in group.items()} for name, group in breakdown.items()}
    write_json(folder / "comparison.json", {"format_version": COMPARISON_VERSION, **content, **groups})
    heading = f"First minus second, over {counted(steps, 'step')} in each of {counted(len(first.episodes), 'episode')}"
    result = f"{total.describe('+.3g')}: {f'the {lower} errs less' if lower else 'within noise'}"
    draw_comparison(folder / "comparison.png", f"{heading}\nMean error {result}", breakdown)
    lines = [f"\n{heading}", f"Error     {result}", *_describe_groups(breakdown, "+.3g")]
    return "\n".join([*lines, f"Results   {folder / 'comparison.json'}", f"Plot      {folder / 'comparison.png'}"])
