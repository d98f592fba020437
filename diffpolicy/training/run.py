"""A training run from start to finish: its settings, its folder, the loop and the summary."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from diffpolicy.config.compose import Overrides
from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.arrays import Episodes
from diffpolicy.training import run_folder
from diffpolicy.training.build import build_trainer
from diffpolicy.training.checkpoints import Checkpoints, newest_intact
from diffpolicy.training.distributed import process_group
from diffpolicy.training.loop import TrainingLoop
from diffpolicy.training.run_config import config_for
from diffpolicy.training.summary import card_facts, final_summary, how_to_resume
from diffpolicy.training.trainer import isolated_from_caller
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import memory_errors_as_user_errors, require


@dataclass(frozen=True)
class Run:
    folder: Path
    config: TrainConfig
    is_finished: bool
    is_main: bool
    summary: str
    """What the run made, or how to resume it."""


def train(overrides: Overrides, arrays: Episodes | None = None) -> Run:
    """Begin or resume. Every process calls this; rank 0 decides whatever depends on the state of the run folder."""
    with isolated_from_caller(), process_group() as distributed, ExitStack() as stack:
        is_main = distributed.is_main
        place, resumes = distributed.broadcast(run_folder.find(overrides) if is_main else None)
        config = config_for(overrides, place, resumes, has_arrays=arrays is not None)
        distributed.claim_device(config.device)
        checkpoint = None
        if is_main and resumes:
            stack.enter_context(run_folder.locked(Path(place)))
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
            log.info(f"Processes {distributed.world_size}, which share each batch of {config.train.batch_size}")
        distributed.barrier()  # all have read the run folder, so rank 0 may change it

        if is_main and not resumes:
            place = str(stack.enter_context(run_folder.claimed(config.run_dir, config.choices["task"], overrides)))
        run_dir = Path(distributed.broadcast(place))
        checkpoints = Checkpoints(
            run_dir, config.checkpoint.keep_last, config.checkpoint.keep_best, card_facts(trainer)
        )
        metrics = stack.enter_context(closing(run_folder.open_log(config, checkpoints, step))) if is_main else None
        if is_main:
            run_folder.record_split(run_dir, validator.dataset, config.init_from, step)
        distributed.barrier()  # a dashboard may have been slow to start
        if config.init_from and not step:
            validator.log_starting_error(trainer.ema.policy)
        try:
            less = f"less than train.batch_size={config.train.batch_size}, or a smaller image.resize or model"
            with memory_errors_as_user_errors(f"Raise train.accumulation, or start a new run with {less}."):
                report = TrainingLoop(trainer, validator, checkpoints, metrics).run()
        except (KeyboardInterrupt, Exception):
            with suppress(OSError):  # the output may be on the disk that is full
                log.info(how_to_resume(checkpoints, arrays))
            raise
        is_finished = trainer.state.step == config.train.steps
        summary = final_summary(trainer, checkpoints, report) if is_finished else how_to_resume(checkpoints, arrays)
        return Run(run_dir, config, is_finished, is_main, summary)
