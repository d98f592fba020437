"""Steps a trainer, and saves, validates and logs when that is due."""

import math
import time
from contextlib import closing
from dataclasses import asdict

from diffpolicy.evaluation.report import Report
from diffpolicy.training.checkpoints import Checkpoints
from diffpolicy.training.curves import draw_curves
from diffpolicy.training.feed import prefetch
from diffpolicy.training.interrupts import SIGNALS, deferred_interrupts, raised_interrupts
from diffpolicy.training.metrics import MetricsLog
from diffpolicy.training.trainer import Trainer
from diffpolicy.training.validation import Validator
from diffpolicy.utils.console import log, progress

SECONDS_BETWEEN_DRAWINGS = 30


class TrainingLoop:
    """Every process runs it. Only rank 0 has `metrics`, and writes."""

    def __init__(
        self, trainer: Trainer, validator: Validator, checkpoints: Checkpoints, metrics: MetricsLog | None
    ) -> None:
        self.trainer, self.validator, self.checkpoints, self.metrics = trainer, validator, checkpoints, metrics
        self._drawn_at = -math.inf

    def run(self) -> Report | None:
        """Train until the last step or `train.stop_at`. Returns the latest rollouts, if there were any."""
        trainer, metrics, report = self.trainer, self.metrics, None
        config, state = trainer.config, trainer.state
        last = min(config.train.steps, config.train.stop_at or config.train.steps)
        work, batches = trainer.work_until, prefetch(trainer.load_batch, state.step, trainer.feed.workers)
        with raised_interrupts(), closing(batches), progress("Training", work(last), work(state.step)) as advance:
            if state.step:  # it may have been stopped between saving and logging
                is_logged = metrics is not None and state.step in metrics.series("loss")
                report = self._after_saving(trainer.distributed.broadcast(is_logged))
            while state.step < last:
                with deferred_interrupts() as signals:
                    while True:
                        started = time.perf_counter()
                        loss = trainer.train_step(next(batches))
                        state.seconds += time.perf_counter() - started
                        note = f"step {state.step}  loss {loss:.4f}  {state.step / state.seconds:.1f} steps/s"
                        advance(work(state.step) - work(state.step - 1), note)
                        # Encoding the frames for frozen steps takes longer than a scheduler waits after its signal.
                        is_due = state.step in (last, trainer.frozen_after)
                        is_due |= trainer.is_due(config.checkpoint.every, config.eval.every)
                        if self._any_rank_was_signalled(signals) or is_due:
                            break
                        if state.record and metrics:
                            metrics.add(state.record)
                    self._save()  # before the rollouts, so that nothing which goes wrong in them costs any training
                report = self._after_saving() or report
        return report

    def _any_rank_was_signalled(self, signals: list[int]) -> bool:
        """Adds the others' signals to `signals`, so that all stop at the same step."""
        counts = self.trainer.distributed.all_reduce(*(number in signals for number in SIGNALS))
        signals += [number for number, count in zip(SIGNALS, counts, strict=True) if count and number not in signals]
        return any(counts)

    def _save(self) -> None:
        trainer, tensors = self.trainer, self.trainer.state_dicts()
        if self.metrics:
            self.metrics.sync()
            self.checkpoints.save(trainer.state.step, trainer.ema.policy, tensors, asdict(trainer.state))
        trainer.distributed.barrier()  # a launcher that sees one process leave ends the others

    def _after_saving(self, is_logged: bool = False) -> Report | None:
        """Validate if that is due, log, draw and prune."""
        trainer, results, report = self.trainer, dict[str, float](), None
        step, record, policy = trainer.state.step, None if is_logged else trainer.state.record, trainer.ema.policy
        if record and trainer.is_due(trainer.config.eval.every):
            results, report = self.validator(policy, step, self.checkpoints.run_dir)
        if metrics := self.metrics:
            if results:
                log.info(f"Step {step}:  " + "  ".join(f"{name} {value:.3f}" for name, value in results.items()))
                self.checkpoints.add_results(step, policy, results, report)
            if record:
                metrics.add(record | results, report.videos if report else ())
            if results or trainer.is_due() or time.monotonic() > self._drawn_at + SECONDS_BETWEEN_DRAWINGS:
                draw_curves(metrics)
                self._drawn_at = time.monotonic()
            self.checkpoints.prune(metrics.checkpoint_scores())
        trainer.distributed.barrier()
        return report
