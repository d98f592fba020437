"""`diffpolicy train`"""

from collections.abc import Sequence
from shlex import quote

import yaml

from diffpolicy.cli import improve
from diffpolicy.cli.help import cfg_flags
from diffpolicy.cli.output import say
from diffpolicy.config.compose import Overrides
from diffpolicy.config.stored import is_improvement
from diffpolicy.utils.errors import require

SWEEP_FLAGS = {"--multirun", "-m"}


def run(arguments: Sequence[str]) -> None:
    flags = {*SWEEP_FLAGS, *cfg_flags(arguments)}
    overrides = Overrides.parse([argument for argument in arguments if argument not in flags])
    is_sweep = SWEEP_FLAGS & set(arguments)
    if (resume := overrides.values.get("resume")) and is_improvement(resume):
        return improve.run(arguments)
    if not is_sweep and not overrides.values.keys() & {"resume", "init_from"}:  # which bring settings of their own
        overrides.compose()  # so that a misspelt setting does not wait for torch
    _train(overrides, bool(is_sweep), only_print=bool(cfg_flags(arguments)))


def _train(overrides: Overrides, is_sweep: bool, only_print: bool) -> None:
    from diffpolicy.training import run_folder
    from diffpolicy.training.distributed import exit_if_peer_lost
    from diffpolicy.training.run import train
    from diffpolicy.training.run_config import config_for
    from diffpolicy.training.summary import next_steps
    from diffpolicy.training.sweep import checked_jobs

    if only_print and is_sweep:
        print("\n".join(job.name for job in checked_jobs(overrides)))
    elif only_print:
        config = config_for(overrides, *run_folder.find(overrides))
        print(yaml.safe_dump(config.model_dump(mode="json", exclude={"choices", "run_id"}), sort_keys=False))
    elif is_sweep:
        _sweep(overrides)
    else:
        with exit_if_peer_lost():
            finished = train(overrides)
        if finished.is_main:
            say(finished.summary)
        if finished.is_finished and finished.is_main:
            say("\nWhat to try next", style="bold")
            for idea, command in next_steps(finished.folder, finished.config).items():
                say(f"  {idea}:\n    {command}")


def _sweep(overrides: Overrides) -> None:
    from diffpolicy.training.sweep import Sweep, write_table

    sweep = Sweep(overrides)
    try:
        sweep.run()
    finally:
        rows, unfinished = write_table(sweep.folder, sweep.jobs)
        if rows:
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            say("\nAt the last step: the mean over seeds +- their standard deviation", style="bold")
            for row in rows:
                say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
            say(f"Table     {sweep.folder / 'results.csv'}")
        if unfinished:
            say(f"\nTo continue, repeat the command with run_dir={quote(str(sweep.folder))}")
    require(
        not unfinished,
        f"{unfinished} of {len(sweep.jobs)} jobs did not finish. Their messages are above, or under "
        f"{sweep.folder / '.submitit'}.",
    )
