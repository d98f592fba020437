"""`diffpolicy train --multirun`: Hydra's sweeper and launchers, with an ordinary run in a folder for each job."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import quote

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

from diffpolicy.config.compose import CONF_DIR, CommandLine, copy_groups, explained, quoted, search_path
from diffpolicy.config.grid import Grid
from diffpolicy.training import requeue, run_folder
from diffpolicy.training.run_config import new_config
from diffpolicy.training.sweep_table import report_sweep
from diffpolicy.utils.console import progress, say
from diffpolicy.utils.errors import UserError, import_extra, require

SWEEP_FLAGS = {"--multirun", "-m"}
SUBMITIT_LAUNCHERS = ("submitit_local", "submitit_slurm")
MAX_TIME_LIMITS = 100  # that a Slurm job is requeued after; Hydra's own default is none
# The job makes its own folder and log.
QUIET_HYDRA = ["hydra.sweep.subdir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]


@dataclass(frozen=True)
class Job:
    """What a launcher calls, here or on another machine."""

    grid: Grid
    folder: Path
    train: Callable[[CommandLine, bool], None]

    def __call__(self, config: object) -> None:
        overrides = list(HydraConfig.get().overrides.task)
        run_dir = self.folder / self.grid.name(overrides)
        line = self.grid.line(overrides)
        line.paths |= dict.fromkeys(("run_dir", "resume"), str(run_dir))  # together: begin it or continue it
        say(f"\nJob       {run_dir.name}", style="bold")
        _export_submitit_team()
        try:
            self.train(line, False)
        except (UserError, OSError) as error:  # the other jobs go on, and the table shows this one as unfinished
            print(f"Error: {error}", file=sys.stderr)


def sweep(line: CommandLine, train: Callable[[CommandLine, bool], None]) -> None:
    require(os.environ.get("WORLD_SIZE", "1") == "1", "A sweep starts its own jobs. Run it without torchrun.")
    require("resume" not in line.paths, "To continue a sweep, repeat its command with run_dir=ITS_FOLDER.")
    for_hydra = [text for text in line.overrides if text.lstrip("+~").startswith(("hydra.", "hydra/"))]
    require(
        not any(text.lstrip("+").startswith(("hydra.sweep.", "hydra.run.")) for text in for_hydra),
        "Name the sweep's folder with run_dir=FOLDER. Each job's is named after its settings.",
    )
    for_hydra = [*QUIET_HYDRA, *_launcher_defaults(for_hydra), *for_hydra]
    grid = Grid.of(replace(line, overrides=[text for text in line.overrides if text not in for_hydra]))
    jobs = grid.jobs()
    with explained(), search_path(line.config_dir) as groups, initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        launcher = compose("config", [*groups, *for_hydra], return_hydra_config=True).hydra.launcher["_target_"]
    with progress("Checking the jobs", len(jobs)) as advance:
        for overrides in jobs:
            try:
                new_config(grid.line(overrides))
            except UserError as error:
                raise UserError(f"In the job {grid.name(overrides)}: {error}") from error
            advance()
    if line.show_config:
        print("\n".join(map(grid.name, jobs)))
        return

    require(
        not launcher.endswith("SlurmLauncher") or (shutil.which("sbatch") and shutil.which("srun")),
        "Slurm's sbatch and srun are not here. Run this on a login node, or use hydra/launcher=submitit_local.",
    )
    folder = _sweep_folder(line)
    say(f"Sweep     {len(jobs)} job{'s' * (len(jobs) > 1)} in {folder}")
    try:
        _launch(Job(grid, folder.absolute(), train), for_hydra)
    finally:
        unfinished = report_sweep(folder, [(grid.swept(job), folder / grid.name(job)) for job in jobs])
        if unfinished:
            say(f"\nTo continue, repeat the command with run_dir={quote(str(folder))}")
    require(
        not unfinished,
        f"{unfinished} of {len(jobs)} jobs did not finish. Their messages are above, or under {folder / '.submitit'}.",
    )


def _launcher_defaults(for_hydra: Sequence[str]) -> list[str]:
    launcher = dict(text.partition("=")[::2] for text in for_hydra).get("hydra/launcher")
    if launcher in SUBMITIT_LAUNCHERS:
        import_extra("hydra_plugins.hydra_submitit_launcher", "slurm")
    return [f"hydra.launcher.max_num_timeout={MAX_TIME_LIMITS}"] if launcher == "submitit_slurm" else []


def _sweep_folder(line: CommandLine) -> Path:
    command = [line.overrides, line.paths]
    if name := line.paths.get("run_dir"):
        folder = Path(name).expanduser()
        if not (folder / "multirun.yaml").exists():
            run_folder.check_unused(folder)
    else:
        folder = requeue.earlier_folder(run_folder.OUTPUTS.glob("*"), command) or run_folder.new_folder(
            run_folder.OUTPUTS, run_folder.dated("sweep")
        )
    requeue.mark(folder, command)
    return folder


def _launch(job: Job, for_hydra: Sequence[str]) -> None:
    with initialize_config_dir(str(CONF_DIR), job_name="diffpolicy", version_base="1.3"):
        hydra = GlobalHydra.instance().hydra  # taken out of its context, so that each job can compose afresh
    assert hydra
    # The copy of the user's groups must be where the cluster's machines can see it.
    groups = copy_groups(job.grid.fixed.config_dir, job.folder / ".conf")
    overrides = [*groups, *for_hydra, f"hydra.sweep.dir={quoted(str(job.folder))}", *job.grid.overrides()]
    try:
        with explained():
            hydra.multirun("config", job, overrides)
    except RuntimeError as error:
        if not type(error).__module__.startswith("submitit."):
            raise
        raise UserError(f"A job was refused or killed. The launcher says:\n{_ends(str(error))}") from error


def _export_submitit_team() -> None:
    """Describe the tasks of a submitit job as torchrun describes its processes."""
    if "SUBMITIT_FOLDER" not in os.environ:
        return
    submitit = import_extra("submitit", "slurm")
    if (job := submitit.JobEnvironment()).num_tasks > 1:
        team = submitit.helpers.TorchDistributedEnvironment()
        if job.num_nodes == 1:
            team.master_addr = "127.0.0.1"
        team.export(set_cuda_visible_devices=False, overwrite=True)


def _ends(text: str) -> str:
    lines = [line for line in text.splitlines() if line.strip("- ")]
    return "\n".join(lines if len(lines) <= 6 else [*lines[:3], "...", *lines[-2:]])
