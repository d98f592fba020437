"""`diffpolicy train`"""

from collections.abc import Sequence
from shlex import quote

import yaml

from diffpolicy.cli.help import cfg_flags
from diffpolicy.config.compose import Overrides
from diffpolicy.training import run_folder
from diffpolicy.training.distributed import exit_if_peer_lost
from diffpolicy.training.run import Run, train
from diffpolicy.training.run_config import config_for
from diffpolicy.training.sweep import checked_jobs, sweep
from diffpolicy.utils.commands import command_line
from diffpolicy.utils.console import say

SWEEP_FLAGS = {"--multirun", "-m"}


def run(arguments: Sequence[str]) -> None:
    flags = {*SWEEP_FLAGS, *cfg_flags(arguments)}
    overrides = Overrides.parse([argument for argument in arguments if argument not in flags])
    is_sweep = SWEEP_FLAGS & set(arguments)
    if cfg_flags(arguments) and is_sweep:
        print("\n".join(job.name for job in checked_jobs(overrides)))
    elif cfg_flags(arguments):
        config = config_for(overrides, *run_folder.find(overrides))
        print(yaml.safe_dump(config.model_dump(mode="json", exclude={"choices", "run_id"}), sort_keys=False))
    elif is_sweep:
        sweep(overrides)
    else:
        with exit_if_peer_lost():
            finished = train(overrides)
        if finished.is_finished and finished.is_main:
            _say_what_is_next(finished)


def _say_what_is_next(finished: Run) -> None:
    run_dir, config = finished.folder, finished.config
    ideas = {"Train for longer": command_line("train", resume=run_dir, **{"train.steps": 2 * config.train.steps})}
    if config.env:
        ideas = {"Score it on the 500 test episodes": command_line("eval", checkpoint=run_dir)} | ideas
    else:
        ideas = {
            "See where it errs on held-out episodes": command_line("eval", checkpoint=run_dir),
            "Serve it to a robot": f"{command_line('serve')} {quote(str(run_dir))}",
            "Export it to ONNX": f"{command_line('export')} {quote(str(run_dir))}",
        } | ideas
    if config.data.path:
        ideas["Use it from Python"] = f"diffpolicy.load({str(run_dir)!r}).agent().act(observation)"
    else:
        ideas["Train on your own data"] = command_line("train", task="auto", **{"data.path": "PATH"})
    say("\nWhat to try next", style="bold")
    for idea, command in ideas.items():
        say(f"  {idea}:\n    {command}")
