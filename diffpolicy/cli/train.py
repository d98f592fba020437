"""`train`, `eval` and `improve`, which take key=value. They import late, so that a typo does not wait for torch."""

from collections.abc import Sequence
from shlex import quote

import yaml
from pydantic import BaseModel

from diffpolicy.cli.output import say, say_table
from diffpolicy.config.compose import Overrides, eval_config
from diffpolicy.config.stored import is_improvement
from diffpolicy.utils.errors import require

SWEEP_FLAGS = {"--multirun", "-m"}


def run_train(arguments: Sequence[str]) -> None:
    overrides, only_print = _parse([argument for argument in arguments if argument not in SWEEP_FLAGS])
    is_sweep = SWEEP_FLAGS & set(arguments)
    if (resume := overrides.values.get("resume")) and is_improvement(resume):
        return run_improve(arguments)
    if not is_sweep and not overrides.values.keys() & {"resume", "init_from"}:  # which bring settings of their own
        overrides.compose()
    from diffpolicy.training import run_folder
    from diffpolicy.training.distributed import exit_if_peer_lost
    from diffpolicy.training.run import train
    from diffpolicy.training.run_config import config_for
    from diffpolicy.training.summary import next_steps
    from diffpolicy.training.sweep import checked_jobs

    if only_print and is_sweep:
        print("\n".join(job.name for job in checked_jobs(overrides)))
    elif only_print:
        _print_settings(config_for(overrides, *run_folder.find(overrides)), exclude={"choices", "run_id"})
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


def run_eval(arguments: Sequence[str]) -> None:
    overrides, only_print = _parse(arguments)
    config = eval_config(overrides)
    if only_print:
        return _print_settings(config)
    from diffpolicy.evaluation.run import evaluations

    for result in evaluations(config):
        say(result.summary)


def run_improve(arguments: Sequence[str]) -> None:
    from diffpolicy.improvement.settings import improve_config

    overrides, only_print = _parse(arguments)
    config = improve_config(overrides)
    if only_print:
        return _print_settings(config)
    from diffpolicy.improvement.run import improve

    say(improve(config).summary)


def _parse(arguments: Sequence[str]) -> tuple[Overrides, bool]:
    """The settings, and whether to print them and stop. Hydra's own spelling of that is --cfg job."""
    flags = {argument for argument in arguments if argument.partition("=")[0] == "--cfg"}
    flags |= {"job"} if flags else set()
    return Overrides.parse([argument for argument in arguments if argument not in flags]), bool(flags)


def _print_settings(config: BaseModel, exclude: set[str] | None = None) -> None:
    print(yaml.safe_dump(config.model_dump(mode="json", exclude=exclude), sort_keys=False))


def _sweep(overrides: Overrides) -> None:
    from diffpolicy.training.sweep import Sweep, write_table

    sweep = Sweep(overrides)
    try:
        sweep.run()
    finally:
        rows, unfinished = write_table(sweep.folder, sweep.jobs)
        if rows:
            say("\nAt the last step: the mean over seeds +- their standard deviation", style="bold")
            say_table(rows)
            say(f"Table     {sweep.folder / 'results.csv'}")
        if unfinished:
            say(f"\nTo continue, repeat the command with run_dir={quote(str(sweep.folder))}")
    require(
        not unfinished,
        f"{unfinished} of {len(sweep.jobs)} jobs did not finish. Their messages are above, or under "
        f"{sweep.folder / '.submitit'}.",
    )
