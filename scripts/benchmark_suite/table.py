"""The Markdown table of what has finished in an output folder."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from benchmark_suite.jobs import RECORD, Record
from benchmark_suite.rows import ROWS
from diffpolicy.evaluation.statistics import bootstrap_mean, paired_p_value, success_rate
from diffpolicy.utils.files import read_json

COLUMNS = (
    *("Row", "Success (95% interval)", "Lowest and highest seed", "Score", "Replay", "Published"),
    *("Training seeds", "Episodes", "Training, CPU min", "Rollouts, CPU min"),
)


@dataclass
class Result:
    record: Record
    episodes: list[dict[str, Any]]
    learning: list[Record]
    """Of the jobs that made the policy."""


def read_results(output: Path, first_seed: int, only: Collection[Path] | None = None) -> dict[str, list[Result]]:
    """By row. `only` names the folders of jobs."""
    results = defaultdict(list)
    for path in sorted(output.glob(f"**/{first_seed}_to_*/{RECORD}")):
        if (only is None or path.parent in only) and (record := Record.read(path.parent)).is_finished:
            learning = [Record.read(output / name) for name in record.learnt_in if (output / name / RECORD).exists()]
            results[record.row].append(Result(record, read_json(path.with_name("results.json"))["episodes"], learning))
    return results


def table(results: dict[str, list[Result]], others: dict[str, list[Result]] | None = None) -> str:
    """With `others`, the last column is the difference from those."""
    columns = [*COLUMNS, *["Change in success, in points (95% interval)"] * (others is not None)]
    lines = [columns, ["---"] * len(columns)]
    shown_beside = {row.baseline for name, row in ROWS.items() if results.get(name)}
    for name, row in ROWS.items():
        replays = results.get(row.baseline or "", [])
        for label, group in _groups(row.title, [] if name in shown_beside else results.get(name, [])):
            change = [] if others is None else [_change(group, others.get(name, []))]
            is_one_of_several = group[0].record.task and len({result.record.task for result in group}) == 1
            published = "" if is_one_of_several else row.published  # papers give the mean
            lines.append([label, *_measures(group), _replay(group, replays), published, *_effort(group), *change])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _groups(title: str, results: Sequence[Result]) -> Iterator[tuple[str, list[Result]]]:
    """A line for each task, and then their mean over the training seeds that have all of them.

    Results with other settings or numbers of episodes are never averaged.
    """
    alike = defaultdict(list)
    for result in results:
        alike[" ".join(result.record.changes), len(result.episodes)].append(result)
    for (changes, _), group in alike.items():
        suffix = f", with `{changes}`" if changes else ""
        tasks = sorted({result.record.task for result in group})
        for task in tasks:
            yield title + f": {task}" * bool(task) + suffix, [result for result in group if result.record.task == task]
        complete = [result for each in _by_seed(group).values() if len(each) == len(tasks) for result in each]
        if len(tasks) > 1 and complete:
            yield f"{title}: mean of {len(tasks)} tasks{suffix}", complete


def _by_seed(results: Sequence[Result]) -> dict[int, list[Result]]:
    seeds = sorted({result.record.seed for result in results})
    return {seed: [result for result in results if result.record.seed == seed] for seed in seeds}


def _by_episode(results: Sequence[Result], measure: str = "success") -> dict[tuple[str, int], float]:
    """The mean over training seeds, for each task and episode. They share their starts, so they are not independent."""
    values = defaultdict(list)
    for result in results:
        for episode in result.episodes:
            values[result.record.task, episode["seed"]].append(float(episode[measure]))
    return {key: mean(each) for key, each in values.items()}


def _measures(group: Sequence[Result]) -> list[str]:
    shares: list[Any] = list(_by_episode(group).values())
    success, rates = success_rate(shares), [mean(_by_episode(each).values()) for each in _by_seed(group).values()]
    return [
        f"{success.mean:.1%} ({100 * success.low:.1f} to {100 * success.high:.1f})",
        f"{min(rates):.1%}, {max(rates):.1%}" if len(rates) > 1 else "",
        f"{mean(_by_episode(group, 'score').values()):.3f}",
    ]


def _replay(group: Sequence[Result], replays: Sequence[Result]) -> str:
    """On the same episodes."""
    replayed, episodes = _by_episode(replays), _by_episode(group)
    return f"{mean(replayed[key] for key in episodes):.0%}" if episodes.keys() <= replayed.keys() else ""


def _effort(group: Sequence[Result]) -> list[str]:
    """Times are the mean for one policy."""
    learning = [record for result in group for record in result.learning]
    is_short = any(record.open_attempts for record in learning)
    minutes = "over " * is_short + f"{sum(record.cpu_seconds for record in learning) / len(group) / 60:.1f}"
    return [
        ", ".join(map(str, _by_seed(group))) if learning else "",
        str(len(group[0].episodes)),
        minutes if learning else "",
        f"{mean(result.record.cpu_seconds for result in group) / 60:.1f}",
    ]


def _change(group: Sequence[Result], others: Sequence[Result]) -> str:
    """Over the training seeds and the episodes that both have."""
    shared = {(r.record.task, r.record.seed) for r in group} & {(r.record.task, r.record.seed) for r in others}
    ours, theirs = (
        _by_episode([r for r in each if (r.record.task, r.record.seed) in shared]) for each in (group, others)
    )
    if not (pairs := [key for key in ours if key in theirs]):
        return ""
    differences = [100 * (ours[key] - theirs[key]) for key in pairs]
    change, before = bootstrap_mean(differences), mean(theirs[key] for key in pairs)
    interval = f"({change.low:+.1f} to {change.high:+.1f})"
    return f"{change.mean:+.1f} {interval} from {before:.1%}, p = {paired_p_value(differences):.2g}"
