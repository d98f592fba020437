"""`diffpolicy train`"""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from shlex import quote

import yaml

from diffpolicy.cli.help import command_line
from diffpolicy.config.compose import CommandLine, override
from diffpolicy.config.settings import TrainConfig
from diffpolicy.evaluation.report import Report, evaluate
from diffpolicy.policy import Policy
from diffpolicy.policy.io.model_card import Facts
from diffpolicy.registry import LOGGERS
from diffpolicy.training import requeue, run_folder
from diffpolicy.training.build import assemble_trainer
from diffpolicy.training.checkpoints import Checkpoints, newest_intact, step_name
from diffpolicy.training.distributed import Team, TeamLost, joined_team
from diffpolicy.training.metrics import MetricsLog, read_metrics
from diffpolicy.training.run_config import check_same_policy, new_config, resumed_config, saved_form
from diffpolicy.training.run_folder import OUTPUTS
from diffpolicy.training.sweep import SWEEP_FLAGS, sweep
from diffpolicy.training.trainer import Trainer
from diffpolicy.utils.console import say
from diffpolicy.utils.errors import UserError, require


def run(arguments: Sequence[str]) -> None:
    line = CommandLine.parse([argument for argument in arguments if argument not in SWEEP_FLAGS])
    if SWEEP_FLAGS & set(arguments):
        sweep(line, train)
    elif line.show_config:
        config = _config(line, *_place(line))
        settings = config.model_dump(mode="json", exclude={"choices", "run_id"})
        print(yaml.safe_dump(override(settings, dict.fromkeys(config.auto, "auto")), sort_keys=False))
    else:
        train(line)


def train(line: CommandLine, suggest_next: bool = True) -> None:
    try:
        _train(line, suggest_next)
    except TeamLost as error:  # the log is closed and the lock released, and `error` keeps the groups alive
        with suppress(OSError):
            sys.stdout.flush()
        with suppress(OSError):
            print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(2)  # nor does submitit get a result, which would tell it that a job being requeued is over


def _train(line: CommandLine, suggest_next: bool) -> None:
    """Every process of a team runs this. The writer decides whatever depends on the state of the run folder."""
    with joined_team() as team, ExitStack() as held:
        place, resume = team.exchange(_place(line) if team.is_writer else None)[0]
        config = _config(line, place, resume)
        team.claim_device(config.device)
        team.check_batch(config.train.batch_size)  # and again when `auto` has become a number
        newest = None
        if team.is_writer and config.run_dir:
            if resume:
                held.enter_context(run_folder.locked(config.run_dir))
                newest = newest_intact(config.run_dir)
            else:
                run_folder.check_unused(config.run_dir)
        start = team.exchange(newest and str(newest))[0]
        trainer = _prepared_trainer(config, team, start and Path(start))

        run_dir = config.run_dir
        if team.is_writer and not resume:
            run_dir = run_dir or run_folder.new_folder(OUTPUTS, run_folder.dated(Path(config.choices["task"]).name))
            run_folder.check_unused(run_dir)  # again: reading the data may have taken minutes
            held.enter_context(run_folder.locked(run_dir))
            run_folder.check_unused(run_dir)
            requeue.mark(run_dir, _command(line))
        run_dir = Path(team.exchange(str(run_dir))[0])
        kept = config.checkpoint
        checkpoints = Checkpoints(run_dir, kept.keep_last, kept.keep_best, _facts(config, trainer))
        metrics = _open_log(config, checkpoints, trainer.progress.step, held) if team.is_writer else None
        team.exchange()  # a dashboard may have been slow to start
        _add_rollouts(trainer, config, run_dir)
        try:
            report = trainer.fit(checkpoints, metrics, config.train.stop_at)
        except (KeyboardInterrupt, Exception):
            with suppress(OSError):  # the output may be on the disk that is full
                _say_how_to_resume(checkpoints)
            raise
        if trainer.progress.step < config.train.steps:
            _say_how_to_resume(checkpoints)
        else:
            _say_what_was_made(trainer, checkpoints, report)
            if suggest_next:
                _say_what_is_next(config, run_dir)


def _command(line: CommandLine) -> list[object]:
    return [line.overrides, line.paths]


def _place(line: CommandLine) -> tuple[str | None, bool]:
    """The run folder, if the command line or an earlier attempt at this job settles it; and whether to resume."""
    resume, run_dir = (name and Path(name).expanduser() for name in map(line.paths.get, ("resume", "run_dir")))
    if resume and resume != run_dir:
        return str(resume), True
    folder = resume or requeue.earlier_folder([run_dir] if run_dir else OUTPUTS.glob("*"), _command(line))
    return (str(folder), (folder / "config.yaml").exists()) if folder else (None, False)


def _config(line: CommandLine, place: str | None, resume: bool) -> TrainConfig:
    line = replace(line, paths={key: path for key, path in line.paths.items() if key != "resume"})
    if place and resume:
        return resumed_config(line, Path(place))
    return new_config(replace(line, paths=line.paths | {"run_dir": place}) if place else line)


def _prepared_trainer(config: TrainConfig, team: Team, checkpoint: Path | None) -> Trainer:
    trainer = assemble_trainer(config, checkpoint)
    trainer.join(team)
    if checkpoint:
        check_same_policy(checkpoint, trainer.policy.spec)
        trainer.restore(checkpoint)
    step = trainer.progress.step
    require(step <= config.train.steps, f"This run is at step {step}, past train.steps={config.train.steps}. Raise it.")
    if team.size > 1:
        say(f"Processes {team.size}, which share each batch of {config.train.batch_size}")
    team.exchange()  # all have read the run folder, so the writer may change it
    return trainer


def _facts(config: TrainConfig, trainer: Trainer) -> Facts:
    settings = saved_form(config)
    return {
        "Dataset": settings["data"]["path"] or "built-in demonstrations by a scripted expert",
        "Further datasets": settings["data"]["more_paths"] or None,
        "Episodes": len(trainer.training.episodes),
        "Frames": len(trainer.training.actions),
        "Fine-tuned from": settings["init_from"],
        "Seed": config.seed,
    }


def _open_log(config: TrainConfig, checkpoints: Checkpoints, step: int, held: ExitStack) -> MetricsLog:
    """The last refusals, and then the first changes to the run folder."""
    run_dir, settings = checkpoints.run_dir, saved_form(config)
    saved_by = min(config.checkpoint.every or config.train.steps, config.train.steps)
    if not step and any(record["step"] >= saved_by for record in read_metrics(run_dir)):
        raise UserError(f"{run_dir} has been trained, but its checkpoints are gone. Put them back, or start a new run.")
    say(f"Run       {run_dir}" + (f", resumed at step {step}" if step else "") + "\n")
    logger = LOGGERS.build(config.logger, run_dir, config.run_id, step, settings)
    run_folder.write_config(run_dir, settings)  # only now, so that a logger's refusal claims nothing
    metrics = held.enter_context(closing(MetricsLog(run_dir, step, logger)))
    checkpoints.set_aside_after(step)
    return metrics


def _add_rollouts(trainer: Trainer, config: TrainConfig, run_dir: Path) -> None:
    def roll_out(policy: Policy, step: int) -> Report | None:
        assert config.env
        folder, settings = run_dir / "rollouts" / step_name(step), config.eval.model_dump(exclude={"every"})
        return evaluate(policy, config.env, folder, share=trainer.team.share_rollouts, **settings)

    if config.env and config.eval.episodes:
        trainer.roll_out = roll_out


def _say_how_to_resume(checkpoints: Checkpoints) -> None:
    say(f"\nStopped. Saved: {checkpoints.newest() or 'no checkpoint yet'}\nTo continue:")
    say(f"  {command_line('train', resume=checkpoints.run_dir)}")


def _say_what_was_made(trainer: Trainer, checkpoints: Checkpoints, report: Report | None) -> None:
    run_dir = checkpoints.run_dir
    say(f"\nTrained {trainer.steps} steps in {timedelta(seconds=round(trainer.progress.seconds))}.", style="bold")
    if report:
        say(report.describe())
        for video in report.videos:
            say(f"Video     {video}")
    if (picture := run_dir / "offline" / step_name(trainer.steps) / "report.png").exists():
        say(f"Report    {picture}")
    say(f"Curves    {run_dir / 'curves.png'}")
    say(f"Checkpoint {checkpoints.newest()}")


def _say_what_is_next(config: TrainConfig, run_dir: Path) -> None:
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
        ideas["Train on your own data"] = command_line("train", task="custom", **{"data.path": "PATH"})
    say("\nWhat to try next", style="bold")
    for idea, command in ideas.items():
        say(f"  {idea}:\n    {command}")
