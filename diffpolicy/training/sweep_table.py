"""The results of a sweep at each job's last step, averaged over seeds."""

import csv
import io
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from diffpolicy.config.multirun import Job
from diffpolicy.config.stored import read_config
from diffpolicy.training.loggers import Record
from diffpolicy.training.metrics import read_metrics
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import write_text

MEASURES = ("score", "success", "action_error", "val_loss", "loss")


class SweepTable(NamedTuple):
    rows: list[list[str]]
    """The headings, then a row for each setting. Empty if no job finished."""
    unfinished: int


def write_table(folder: Path, jobs: Sequence[Job]) -> SweepTable:
    """Write `results.csv`: the results at each job's last step, averaged over seeds."""
    keys = [key for key in jobs[0].swept if key != "seed"]
    groups: dict[tuple[str, ...], list[Record | None]] = defaultdict(list)
    for job in jobs:
        groups[tuple(job.swept[key] for key in keys)].append(_last_record(folder / job.name))
    records = [record for group in groups.values() for record in group]
    measures = [name for name in MEASURES if any(name in record for record in records if record)]

    shown = [[*keys, "seeds", *measures]]
    stored: list[list[object]] = [[*keys, "seeds", *(f"{m}_{part}" for m in measures for part in ("mean", "std"))]]
    for labels, group in groups.items():
        finished = [record for record in group if record]
        spreads = [_mean_and_deviation([record[name] for record in finished if name in record]) for name in measures]
        count = str(len(finished)) + (f" of {len(group)}" if len(finished) < len(group) else "")
        cells = [" +- ".join(f"{number:.3f}" for number in spread if number is not None) for spread in spreads]
        shown.append([*labels, count, *cells])
        stored.append([*labels, len(finished), *(number for spread in spreads for number in spread)])

    if any(records):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(stored)
        write_text(folder / "results.csv", text.getvalue())
    return SweepTable(shown if any(records) else [], records.count(None))


def _last_record(run_dir: Path) -> Record | None:
    with suppress(UserError):  # it never began
        steps = read_config(run_dir)["train"]["steps"]
        return next((record for record in read_metrics(run_dir) if record["step"] == steps), None)
    return None


def _mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None
