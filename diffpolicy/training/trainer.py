"""The one trainer."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from diffpolicy.console import progress, say, warn
from diffpolicy.data.windows import Batch, Windows
from diffpolicy.errors import require
from diffpolicy.evaluation.report import Report
from diffpolicy.policy import Policy
from diffpolicy.policy.storage import read_tensors
from diffpolicy.training.batches import Purpose, generator_for, training_batches
from diffpolicy.training.checkpoints import Checkpoints, read_progress, read_state, step_name
from diffpolicy.training.curves import draw_curves
from diffpolicy.training.ema import Ema
from diffpolicy.training.interrupts import deferred_interrupts
from diffpolicy.training.loggers import Record
from diffpolicy.training.metrics import MetricsLog
from diffpolicy.training.optimizer import Optimizer

MOST_VALIDATION_WINDOWS = 2048


@dataclass
class Progress:
    """What a resume needs apart from tensors."""

    data_digest: str
    threads: int
    step: int = 0
    seconds: float = 0.0
    unlogged_losses: list[float] = field(default_factory=list)
    record: Record | None = None
    """This step's line of the log, if it gets one."""


@dataclass(kw_only=True)
class Trainer:
    policy: Policy
    ema: Ema
    optimizer: Optimizer
    training: Windows
    validation: Windows | None
    roll_out: Callable[[Policy, int], Report] | None = None
    """Evaluates the averaged policy of a step."""
    assess: Callable[[Policy, Path], dict[str, float]] | None = None
    """Measures its errors on held-out episodes, and writes a report into the folder."""
    seed: int
    steps: int
    batch_size: int
    noise_draws: int
    mask_padding: bool
    dtype: torch.dtype
    workers: int
    log_every: int
    eval_every: int
    checkpoint_every: int

    def __post_init__(self) -> None:
        self.progress = Progress(self.training.digest(), torch.get_num_threads())

    def restore(self, checkpoint: Path) -> None:
        saved = Progress(**read_progress(checkpoint))
        require(
            saved.data_digest == self.progress.data_digest,
            "The dataset's episodes or values have changed since this run began. "
            "Point data.path at the original data, or start a new run.",
        )
        if saved.threads != self.progress.threads and self.policy.device.type == "cpu":
            warn(f"The run used {saved.threads} threads and now has {self.progress.threads}, so rounding will differ.")
            saved.threads = self.progress.threads
        self.policy.load_state_dict(read_state(checkpoint, "model"))
        self.optimizer.load_state_dict(read_state(checkpoint, "optimizer"))
        self.ema.policy.load_state_dict(read_tensors(checkpoint / "policy" / "model.safetensors"))
        self.progress = saved

    def fit(self, checkpoints: Checkpoints, metrics: MetricsLog, stop_at: int | None = None) -> Report | None:
        """Train until the last step or `stop_at`. Returns the latest rollouts, if there were any."""
        state, report = self.progress, None
        last = min(self.steps, stop_at or self.steps)
        if state.step and state.step not in metrics.series("loss"):  # stopped between saving and logging
            report = self._review(checkpoints, metrics)
        batches = training_batches(self.training, self.batch_size, self.seed, state.step, self.workers)
        with progress("Training", last, state.step) as advance:
            while state.step < last:
                with deferred_interrupts() as interrupts:
                    while True:
                        started = time.perf_counter()
                        loss = self.learn(next(batches))
                        state.seconds += time.perf_counter() - started
                        advance(note=f"step {state.step}  loss {loss:.4f}  {state.step / state.seconds:.1f} steps/s")
                        if interrupts or state.step == last or self._due(self.checkpoint_every, self.eval_every):
                            break
                        if state.record:
                            metrics.add(state.record)
                    # Saved before the rollouts, so that nothing which goes wrong in them can cost any training.
                    tensors = {"model": self.policy.state_dict(), "optimizer": self.optimizer.state_dict()}
                    checkpoints.save(state.step, self.ema.policy, tensors, asdict(state))
                report = self._review(checkpoints, metrics) or report
        return report

    def learn(self, batch: Batch) -> float:
        """Take one step, and return its loss."""
        state, step = self.progress, self.progress.step + 1
        generator = generator_for(self.seed, Purpose.STEP, step)
        objective = self.policy.loss(batch, generator, self.noise_draws, self.mask_padding, self.dtype)
        gradient_norm, loss = self.optimizer.backward(objective), objective.item()
        require(
            math.isfinite(loss) and (math.isfinite(gradient_norm) or self.optimizer.scaler.is_enabled()),
            f"At step {step} the loss is {loss} and its gradient's norm {gradient_norm}, so training stopped. "
            "Earlier checkpoints are intact. Try a lower optimizer.lr and optimizer.muon_lr.",
        )
        self.optimizer.step(step)
        self.ema.update(step)

        state.step, state.record = step, None
        state.unlogged_losses.append(loss)
        if step == 1 or self._due(self.log_every, self.eval_every):
            state.record = {
                "step": step,
                "loss": sum(state.unlogged_losses) / len(state.unlogged_losses),
                "lr": self.optimizer.lr * self.optimizer.schedule(step),
                "ema_decay": self.ema.decay(step),
                "seconds": round(state.seconds, 2),
            }
            if math.isfinite(gradient_norm):  # JSON has no infinity
                state.record["grad_norm"] = gradient_norm
            state.unlogged_losses.clear()
        return loss

    def _review(self, checkpoints: Checkpoints, metrics: MetricsLog) -> Report | None:
        """After a save: evaluate if that is due, log, draw and prune."""
        step, report, results = self.progress.step, None, {}
        if self.progress.record:
            if self.validation and self._due(self.eval_every):
                results["val_loss"] = self._validation_loss(self.validation)
            if self.assess and self._due(self.eval_every):
                results |= self.assess(self.ema.policy, checkpoints.run_dir / "offline" / step_name(step))
            if self.roll_out and self._due(self.eval_every):
                report = self.roll_out(self.ema.policy, step)
                results |= {"score": report.score.mean, "success": report.success.mean}
            if results:
                say(f"Step {step}:  " + "  ".join(f"{name} {value:.3f}" for name, value in results.items()))
            metrics.add(self.progress.record | results, report.videos if report else ())
        draw_curves(metrics)
        checkpoints.prune(metrics.merits())
        return report

    @torch.no_grad()
    def _validation_loss(self, windows: Windows) -> float:
        """Of the averaged weights, on the same windows and noise every time."""
        generator = generator_for(self.seed, Purpose.VALIDATION)
        chosen = torch.randperm(len(windows), generator=generator)[:MOST_VALIDATION_WINDOWS]
        total = 0.0
        for indices in chosen.split(self.batch_size):
            total += len(indices) * self.ema.policy.loss(windows.batch(indices), generator, 1, self.mask_padding).item()
        return total / len(chosen)

    def _due(self, *intervals: int) -> bool:
        """The last step is due for everything; an interval of 0 means no other step is."""
        step = self.progress.step
        return step == self.steps or any(every and step % every == 0 for every in intervals)
