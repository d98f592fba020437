"""`diffpolicy train`"""

from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import yaml

from diffpolicy.cli.assemble import assemble_trainer
from diffpolicy.cli.compose import CommandLine
from diffpolicy.cli.help import command_line
from diffpolicy.cli.schema import TrainConfig
from diffpolicy.cli.train_config import new_config, resumed_config, saved_form
from diffpolicy.console import say
from diffpolicy.errors import require
from diffpolicy.evaluation.report import Report, evaluate
from diffpolicy.policy import Policy
from diffpolicy.registry import LOGGERS
from diffpolicy.training import run_folder
from diffpolicy.training.checkpoints import Checkpoints, step_name
from diffpolicy.training.metrics import MetricsLog, read_metrics
from diffpolicy.training.trainer import Trainer

OUTPUTS = Path("outputs")


def run(arguments: Sequence[str]) -> None:
    line = CommandLine.parse(arguments)
    resume = line.paths.pop("resume", None)
    config = resumed_config(line, Path(resume).expanduser()) if resume else new_config(line)
    if line.show_config:
        print(yaml.safe_dump(config.model_dump(mode="json", exclude={"choices", "run_id"}), sort_keys=False))
        return
    if config.run_dir and not resume:
        run_folder.check_unused(config.run_dir)

    trainer = assemble_trainer(config)
    run_dir = config.run_dir or run_folder.new_folder(OUTPUTS, run_folder.dated(Path(config.choices["task"]).name))
    if not resume:
        run_folder.check_unused(run_dir)  # again: reading the data may have taken minutes
    with run_folder.locked(run_dir):
        checkpoints = Checkpoints(run_dir, config.checkpoint.keep_last, config.checkpoint.keep_best)
        try:
            report = _train(trainer, config, checkpoints)
        except KeyboardInterrupt:
            _say_how_to_resume(checkpoints)
            raise
    if trainer.progress.step < config.train.steps:
        _say_how_to_resume(checkpoints)
    else:
        _say_what_is_next(trainer, config, checkpoints, report)


def _train(trainer: Trainer, config: TrainConfig, checkpoints: Checkpoints) -> Report | None:
    run_dir, settings = checkpoints.run_dir, saved_form(config)
    if newest := checkpoints.newest():
        trainer.restore(newest)
    else:
        saved_by = min(config.checkpoint.every or config.train.steps, config.train.steps)
        require(
            all(record["step"] < saved_by for record in read_metrics(run_dir)),
            f"{run_dir} has been trained, but its checkpoints are gone. Put them back, or start a new run.",
        )
    step = trainer.progress.step
    require(
        step <= config.train.steps,
        f"This run is at step {step}, past train.steps={config.train.steps}. Raise it.",
    )
    say(f"Run       {run_dir}" + (f", resumed at step {step}" if step else "") + "\n")

    def roll_out(policy: Policy, step: int) -> Report:
        assert config.env
        return evaluate(
            policy,
            config.env,
            run_dir / "rollouts" / step_name(step),
            **config.eval.model_dump(exclude={"every"}),
        )

    if config.env and config.eval.episodes:
        trainer.roll_out = roll_out
    with closing(LOGGERS.build(config.logger, run_dir, config.run_id, step, settings)) as logger:
        run_folder.write_config(run_dir, settings)  # only now, so that a logger's refusal claims nothing
        return trainer.fit(checkpoints, MetricsLog(run_dir, step, logger), config.train.stop_at)


def _say_how_to_resume(checkpoints: Checkpoints) -> None:
    say(f"\nStopped. Saved: {checkpoints.newest() or 'no checkpoint yet'}\nTo continue:")
    say(f"  {command_line('train', resume=checkpoints.run_dir)}")


def _say_what_is_next(trainer: Trainer, config: TrainConfig, checkpoints: Checkpoints, report: Report | None) -> None:
    run_dir = checkpoints.run_dir
    say(
        f"\nTrained {config.train.steps} steps in {timedelta(seconds=round(trainer.progress.seconds))}.",
        style="bold",
    )
    if report:
        say(report.describe())
        for video in report.videos:
            say(f"Video     {video}")
    if (picture := run_dir / "offline" / step_name(config.train.steps) / "report.png").exists():
        say(f"Report    {picture}")
    say(f"Curves    {run_dir / 'curves.png'}")
    say(f"Checkpoint {checkpoints.newest()}")

    ideas = {"Train for longer": command_line("train", resume=run_dir, **{"train.steps": 2 * config.train.steps})}
    if config.env:
        ideas = {"Score it on the 500 test episodes": command_line("eval", checkpoint=run_dir)} | ideas
    if config.data.path:
        ideas["Use it from Python"] = f"diffpolicy.load({str(run_dir)!r}).agent().act(observation)"
    else:
        ideas["Train on your own data"] = command_line("train", task="custom", **{"data.path": "PATH"})
    say("\nWhat to try next", style="bold")
    for idea, command in ideas.items():
        say(f"  {idea}:\n    {command}")
