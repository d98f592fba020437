"""A sweep: an ordinary run for each job, in a folder of its own, and a table of their results."""

import csv
import io
import os
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from diffpolicy.config.compose import Overrides
from diffpolicy.config.multirun import Job, Launcher, expand
from diffpolicy.config.stored import read_config
from diffpolicy.training import run_folder
from diffpolicy.training.distributed import exit_if_peer_lost
from diffpolicy.training.loggers import Record
from diffpolicy.training.metrics import read_metrics
from diffpolicy.training.run import train
from diffpolicy.training.run_config import config_for
from diffpolicy.utils.console import HEADING, log, progress
from diffpolicy.utils.errors import UserError, import_extra, require
from diffpolicy.utils.files import OUTPUTS, new_output_folder, write_text
from diffpolicy.utils.text import counted

MEASURES = ("score", "success", "action_error", "val_loss", "loss")


def checked_jobs(overrides: Overrides) -> list[Job]:
    require(os.environ.get("WORLD_SIZE", "1") == "1", "A sweep starts its own jobs. Run it without torchrun.")
    require("resume" not in overrides.values, "To continue a sweep, repeat its command with run_dir=ITS_FOLDER.")
    jobs = expand(overrides)
    with progress("Checking the jobs", len(jobs)) as advance:
        for job in jobs:
            try:
                config_for(job.overrides, None, resumes=False)
            except UserError as error:
                raise UserError(f"In the job {job.name}: {error}") from error
            advance()
    return jobs


class Sweep:
    def __init__(self, overrides: Overrides) -> None:
        self._launcher, self.jobs = Launcher(overrides), checked_jobs(overrides)
        self.folder = _claim_folder(overrides)

    def run(self) -> None:
        log.info(f"Sweep     {counted(len(self.jobs), 'job')} in {self.folder}")
        folder = self.folder.absolute()
        self._launcher.launch(partial(_run_job, folder, [job.name for job in self.jobs], _gpus()), self.jobs, folder)


def _claim_folder(overrides: Overrides) -> Path:
    if name := overrides.values.get("run_dir"):
        folder = Path(name).expanduser()
        if not (folder / "multirun.yaml").exists():
            run_folder.check_unused(folder)
    else:
        folder = run_folder.earlier_folder(OUTPUTS.glob("*"), overrides) or new_output_folder("sweep")
    run_folder.mark(folder, overrides)
    return folder


def _gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [
        str(gpu) for gpu in (range(torch.cuda.device_count()) if visible is None else visible.split(",")) if gpu != ""
    ]


def _take_own_gpus(number: int, gpus: list[str]) -> None:
    """submitit's local launcher gives every job the first GPUs. With more jobs than GPUs, they go round."""
    if os.environ.get("SUBMITIT_EXECUTOR") == "local" and gpus:
        count = min(max(1, len(_gpus())), len(gpus))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[(number * count + n) % len(gpus)] for n in range(count))


def _run_job(folder: Path, names: list[str], gpus: list[str], job: Job) -> None:
    place = dict.fromkeys(("run_dir", "resume"), str(folder / job.name))  # together: begin it or continue it
    log.info(f"\nJob       {job.name}", extra=HEADING)
    _take_own_gpus(names.index(job.name), gpus)
    _export_submitit_ranks()
    try:
        with exit_if_peer_lost():
            run = train(job.overrides.adding(place))
        if run.is_main:
            log.info(run.summary)
    except (UserError, OSError) as error:  # the other jobs go on, and the table shows this one as unfinished
        log.error(error)


def _export_submitit_ranks() -> None:
    """Describe the tasks of a submitit job as torchrun describes its processes."""
    if "SUBMITIT_FOLDER" not in os.environ:
        return
    submitit = import_extra("submitit", "slurm")
    if (job := submitit.JobEnvironment()).num_tasks > 1:
        environment = submitit.helpers.TorchDistributedEnvironment()
        if job.num_nodes == 1:
            environment.master_addr = "127.0.0.1"
        environment.export(set_cuda_visible_devices=False, overwrite=True)


def write_table(folder: Path, jobs: Sequence[Job]) -> tuple[list[list[str]], int]:
    """Write `results.csv`: the results at each job's last step, averaged over seeds.

    Returns the headings and rows to show, which are empty if no job finished, and how many did not.
    """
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
    return shown if any(records) else [], records.count(None)


def _last_record(run_dir: Path) -> Record | None:
    with suppress(UserError):  # it never began
        steps = read_config(run_dir)["train"]["steps"]
        return next((record for record in read_metrics(run_dir) if record["step"] == steps), None)
    return None


def _mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None
