"""A training run from start to finish: its settings, its folder, the loop and the summary."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch

from diffpolicy.config.compose import Overrides
from diffpolicy.config.settings import TrainConfig
from diffpolicy.config.stored import write_config
from diffpolicy.data.arrays import Episodes
from diffpolicy.evaluation.report import Report
from diffpolicy.policy.io.model_card import Facts
from diffpolicy.registry import LOGGERS
from diffpolicy.training import run_folder
from diffpolicy.training.build import build_trainer
from diffpolicy.training.checkpoints import Checkpoints, newest_intact, step_name
from diffpolicy.training.distributed import process_group
from diffpolicy.training.forgetting import describe_forgetting
from diffpolicy.training.loop import TrainingLoop
from diffpolicy.training.metrics import MetricsLog, read_metrics
from diffpolicy.training.run_config import config_for, saved_form
from diffpolicy.training.split_record import record_split
from diffpolicy.training.trainer import Trainer
from diffpolicy.utils.commands import command_line
from diffpolicy.utils.console import say
from diffpolicy.utils.errors import UserError, memory_errors_as_user_errors, require


@dataclass(frozen=True)
class Run:
    folder: Path
    config: TrainConfig
    is_finished: bool
    is_main: bool


def train(overrides: Overrides, arrays: Episodes | None = None) -> Run:
    """Begin or resume. Every process calls this; rank 0 decides whatever depends on the state of the run folder."""
    # The caller keeps its random state, and may have gradients turned off.
    isolated = torch.random.fork_rng(devices=[])
    with (
        isolated,
        torch.inference_mode(False),
        torch.enable_grad(),
        process_group() as distributed,
        ExitStack() as held,
    ):
        is_main = distributed.is_main
        place, resumes = distributed.broadcast(run_folder.find(overrides) if is_main else None)
        config = config_for(overrides, place, resumes, has_arrays=arrays is not None)
        distributed.claim_device(config.device)
        checkpoint = None
        if is_main and resumes:
            held.enter_context(run_folder.locked(Path(place)))
            checkpoint = newest_intact(Path(place))
        elif is_main and place:
            run_folder.check_unused(Path(place))
        checkpoint = distributed.broadcast(checkpoint and str(checkpoint))

        with memory_errors_as_user_errors("Use less data (data.episodes, data.stride) or a smaller model."):
            trainer, validator = build_trainer(config, distributed, arrays, checkpoint and Path(checkpoint))
        config, step = trainer.config, trainer.state.step
        require(
            step <= config.train.steps, f"This run is at step {step}, past train.steps={config.train.steps}. Raise it."
        )
        if distributed.world_size > 1:
            say(f"Processes {distributed.world_size}, which share each batch of {config.train.batch_size}")
        distributed.barrier()  # all have read the run folder, so rank 0 may change it

        if is_main and not resumes:
            place = str(held.enter_context(run_folder.claimed(config.run_dir, config.choices["task"], overrides)))
        run_dir = Path(distributed.broadcast(place))
        checkpoints = Checkpoints(run_dir, config.checkpoint.keep_last, config.checkpoint.keep_best, _facts(trainer))
        metrics = held.enter_context(closing(_open_log(config, checkpoints, step))) if is_main else None
        if is_main:
            record_split(run_dir, validator.dataset, config.init_from, step)
        distributed.barrier()  # a dashboard may have been slow to start
        if config.init_from and not step:
            validator.say_starting_error(trainer.ema.policy)
        try:
            batch = f"train.batch_size={config.train.batch_size}"
            with memory_errors_as_user_errors(f"Start a new run with less than {batch}, or raise train.accumulation."):
                report = TrainingLoop(trainer, validator, checkpoints, metrics).run()
        except (KeyboardInterrupt, Exception):
            with suppress(OSError):  # the output may be on the disk that is full
                _say_how_to_resume(checkpoints, arrays)
            raise
        if is_finished := trainer.state.step == config.train.steps:
            _say_what_was_made(trainer, checkpoints, report)
        else:
            _say_how_to_resume(checkpoints, arrays)
        return Run(run_dir, config, is_finished, is_main)


def _facts(trainer: Trainer) -> Facts:
    settings = saved_form(trainer.config)
    data = settings["data"]
    return {
        "Dataset": data["path"] or ("built-in demonstrations by a scripted expert" if data["demos"] else "arrays"),
        "Further datasets": data["more_paths"] or None,
        "Episodes": len(trainer.windows.episodes),
        "Frames": len(trainer.windows.actions),
        "Fine-tuned from": settings["init_from"],
        "Seed": settings["seed"],
    }


def _open_log(config: TrainConfig, checkpoints: Checkpoints, step: int) -> MetricsLog:
    """The last refusals, and then the first changes to the run folder."""
    run_dir, settings = checkpoints.run_dir, saved_form(config)
    saved_by = min(config.checkpoint.every or config.train.steps, config.train.steps)
    if not step and any(record["step"] >= saved_by for record in read_metrics(run_dir)):
        raise UserError(f"{run_dir} has been trained, but its checkpoints are gone. Put them back, or start a new run.")
    say(f"Run       {run_dir}" + (f", resumed at step {step}" if step else "") + "\n")
    logger = LOGGERS.build(config.logger, run_dir, config.run_id, step, settings)
    write_config(run_dir, settings)  # only now, so that a logger's refusal claims nothing
    checkpoints.set_aside_after(step)
    return MetricsLog(run_dir, step, logger)


def _say_how_to_resume(checkpoints: Checkpoints, arrays: Episodes | None) -> None:
    run_dir = checkpoints.run_dir
    in_python = f"diffpolicy.train(episodes, {{'resume': {str(run_dir)!r}}})"
    say(f"\nStopped. Saved: {checkpoints.newest() or 'no checkpoint yet'}\nTo continue:")
    say(f"  {command_line('train', resume=run_dir) if arrays is None else in_python}")


def _say_what_was_made(trainer: Trainer, checkpoints: Checkpoints, report: Report | None) -> None:
    run_dir, state = checkpoints.run_dir, trainer.state
    say(f"\nTrained {state.step} steps in {timedelta(seconds=round(state.seconds))}.", style="bold")
    if trainer.config.init_from and trainer.distributed.is_main:
        say(describe_forgetting(trainer.ema.policy, trainer.config.init_from))
    if report:
        say(report.describe())
        for video in report.videos:
            say(f"Video     {video}")
    if (image := run_dir / "offline" / step_name(state.step) / "report.png").exists():
        say(f"Report    {image}")
    say(f"Curves    {run_dir / 'curves.png'}")
    say(f"Checkpoint {checkpoints.newest()}")
