"""The one trainer."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffpolicy.data.windows import Batch, Windows
from diffpolicy.evaluation.report import Report
from diffpolicy.policy import Policy
from diffpolicy.policy.io.storage import read_tensors
from diffpolicy.training.batches import Purpose, generator_for, read_ahead, step_indices
from diffpolicy.training.checkpoints import Checkpoints, read_state, step_name
from diffpolicy.training.curves import draw_curves
from diffpolicy.training.distributed import Team
from diffpolicy.training.ema import Ema
from diffpolicy.training.interrupts import SIGNALS, deferred_interrupts, raised_interrupts
from diffpolicy.training.metrics import MetricsLog
from diffpolicy.training.optimizer import Optimizer
from diffpolicy.training.pieces import Objective, Piece, read_pieces
from diffpolicy.training.state import Progress
from diffpolicy.utils.console import progress, say, warn
from diffpolicy.utils.errors import UserError, require

MAX_VALIDATION_WINDOWS = 2048
SECONDS_BETWEEN_DRAWINGS = 30
AFTER_DIVERGING = (
    "Earlier checkpoints are intact. Start a new run with a lower optimizer.lr and optimizer.muon_lr; "
    "init_from=RUN_DIR keeps what this one had learnt."
)


@dataclass(kw_only=True)
class Trainer:
    policy: Policy
    ema: Ema
    optimizer: Optimizer
    training: Windows
    validation: Windows | None
    roll_out: Callable[[Policy, int], Report | None] | None = None
    """Evaluates the averaged policy of a step. Every process calls it, and the writer gets the report."""
    assess: Callable[[Policy, Path], dict[str, float]] | None = None
    """Measures its errors on held-out episodes, and writes a report into the folder. Only the writer calls it."""
    seed: int
    steps: int
    batch_size: int
    """Over all processes."""
    accumulation: int = 1
    noise_draws: int
    mask_padding: bool
    dtype: torch.dtype
    workers: int
    log_every: int
    eval_every: int
    checkpoint_every: int
    team: Team = field(default_factory=Team, init=False)

    def __post_init__(self) -> None:
        self.progress = Progress.at_start(self.training, 1, self.accumulation)
        self._objective: Any = Objective(self.policy, self.noise_draws, self.mask_padding, self.dtype)
        self._interrupts: list[int] = []
        self._must_save, self._drawn_at = False, -math.inf

    def join(self, team: Team) -> None:
        """From now on, learn from this process's share of each batch. Call it before `restore`."""
        if team.size > 1:
            team.check_batch(self.batch_size)
            self.team, self.progress.cut = team, f"{team.size} x {self.accumulation}"
            digests = team.exchange(self.progress.data_digest)
            require(len(set(digests)) == 1, "The processes see different data. Give every machine the same dataset.")
            self._objective = team.parallel(self._objective, self.policy.device)

    def restore(self, checkpoint: Path) -> None:
        saved, now = Progress.saved_in(checkpoint), self.progress
        require(
            not (change := saved.data_change(now)),
            f"The dataset has changed since this run began: {change}. "
            "Point data.path at the original data, or start a new run.",
        )
        if saved.cut != now.cut:
            warn(f"Processes x accumulation was {saved.cut} and is now {now.cut}, so rounding will differ.")
        elif saved.threads != now.threads and self.policy.device.type == "cpu":
            warn(f"The run used {saved.threads} threads and now has {now.threads}, so rounding will differ.")
        try:
            self.policy.load_state_dict(read_state(checkpoint, "model"))
            self.ema.policy.load_state_dict(read_tensors(checkpoint / "policy" / "model.safetensors"))
        except RuntimeError as error:
            raise UserError(
                f"The model has changed since {checkpoint} was saved. {str(error).splitlines()[1].strip()[:300]}\n"
                "Go back to the code that trained it, or start a new run."
            ) from error
        self.optimizer.load_state_dict(read_state(checkpoint, "optimizer"))
        self.progress = replace(saved, threads=now.threads, cut=now.cut, data_parts=now.data_parts)

    def fit(self, checkpoints: Checkpoints, metrics: MetricsLog | None, stop_at: int | None = None) -> Report | None:
        """Train until the last step or `stop_at`. Returns the latest rollouts, if there were any.

        Only the team's writer has `metrics`.
        """
        state, report = self.progress, None
        last = min(self.steps, stop_at or self.steps)
        batches = read_ahead(self._read, state.step, self.workers)
        with raised_interrupts(), closing(batches), progress("Training", last, state.step) as advance:
            if state.step:  # it may have been stopped between saving and logging
                is_logged = self.team.exchange(metrics is not None and state.step in metrics.series("loss"))[0]
                report = self._review(checkpoints, metrics, is_logged)
            while state.step < last:
                with deferred_interrupts() as self._interrupts:
                    while True:
                        started = time.perf_counter()
                        loss = self.learn(next(batches))
                        state.seconds += time.perf_counter() - started
                        advance(note=f"step {state.step}  loss {loss:.4f}  {state.step / state.seconds:.1f} steps/s")
                        if self._must_save or state.step == last or self._due(self.checkpoint_every, self.eval_every):
                            break
                        if state.record and metrics:
                            metrics.add(state.record)
                    # Saved before the rollouts, so that nothing which goes wrong in them can cost any training.
                    self._save(checkpoints, metrics)
                report = self._review(checkpoints, metrics) or report
        return report

    def learn(self, batch: Batch | Sequence[Piece]) -> float:
        """Take one step on a whole batch, or on this process's pieces of one. Returns the whole batch's loss."""
        state, step = self.progress, self.progress.step + 1
        losses: list[Tensor] = []
        gradient_norm = self.optimizer.backward(
            self._losses([Piece(batch)] if isinstance(batch, Batch) else batch, step, losses)
        )
        loss = self._agree(float(sum(losses)))
        require(
            math.isfinite(loss) and (math.isfinite(gradient_norm) or self.optimizer.scaler.is_enabled()),
            f"At step {step} the loss is {loss} and its gradient's norm {gradient_norm}, so training stopped. "
            + AFTER_DIVERGING,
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

    def _read(self, step: int) -> list[Piece]:
        indices = step_indices(len(self.training), self.batch_size, self.seed, step)
        return read_pieces(self.training, indices, self.team, self.accumulation, self.mask_padding)

    def _losses(self, pieces: Sequence[Piece], step: int, values: list[Tensor]) -> Iterator[Tensor]:
        """Each piece's loss, computed only once the one before has been differentiated and its memory freed."""
        shared = self.team.size > 1
        for piece in pieces:
            with self._objective.no_sync() if shared and piece is not pieces[-1] else nullcontext():
                loss = self._objective(piece, generator_for(self.seed, Purpose.STEP, step))
                values.append(loss.detach())
                yield loss * self.team.size if shared else loss  # the team's gradients are averaged, not added

    def _agree(self, own_loss: float) -> float:
        """Add up the team's loss, and learn of signals to any of its processes, so that all stop at the same step."""
        loss, *counts = self.team.sum(own_loss, *(number in self._interrupts for number in SIGNALS))
        self._interrupts += [n for n, count in zip(SIGNALS, counts, strict=True) if count and n not in self._interrupts]
        self._must_save = any(counts)
        return loss

    def _save(self, checkpoints: Checkpoints, metrics: MetricsLog | None) -> None:
        state, weights = self.progress, self.policy.state_dict()
        require(
            all(values.isfinite().all() for values in self.policy.parameters())
            and not any(values.isnan().any() for values in self.policy.buffers()),  # a mask may hold infinities
            f"Step {state.step} left weights that are not finite, so training stopped. {AFTER_DIVERGING}",
        )
        if metrics:
            metrics.sync()
            tensors = {"model": weights, "optimizer": self.optimizer.state_dict()}
            checkpoints.save(state.step, self.ema.policy, tensors, asdict(state))
        self.team.exchange()  # a launcher that sees one process leave ends the others

    def _review(self, checkpoints: Checkpoints, metrics: MetricsLog | None, is_logged: bool = False) -> Report | None:
        """After a save: evaluate if that is due, log, draw and prune."""
        step, record = self.progress.step, None if is_logged else self.progress.record
        results, report = self._evaluate(checkpoints.run_dir) if record and self._due(self.eval_every) else ({}, None)
        if metrics:
            if results:
                say(f"Step {step}:  " + "  ".join(f"{name} {value:.3f}" for name, value in results.items()))
                checkpoints.add_results(step, self.policy, results, report)
            if record:
                metrics.add(record | results, report.videos if report else ())
            if results or step == self.steps or time.monotonic() > self._drawn_at + SECONDS_BETWEEN_DRAWINGS:
                draw_curves(metrics)
                self._drawn_at = time.monotonic()
            checkpoints.prune(metrics.merits())
        self.team.exchange()
        return report

    def _evaluate(self, run_dir: Path) -> tuple[dict[str, float], Report | None]:
        step, policy, results = self.progress.step, self.ema.policy, {}
        self.team.adopt_buffers(policy)
        if self.validation:
            results["val_loss"] = self._validation_loss(self.validation)
        report = self.roll_out(policy, step) if self.roll_out else None
        if self.assess and self.team.is_writer:
            results |= self.assess(policy, run_dir / "offline" / step_name(step))
        return results | ({"score": report.score.mean, "success": report.success.mean} if report else {}), report

    @torch.no_grad()
    def _validation_loss(self, windows: Windows) -> float:
        """Of the averaged weights, on the same windows and noise every time."""
        generator = generator_for(self.seed, Purpose.VALIDATION)
        chosen = torch.randperm(len(windows), generator=generator)[:MAX_VALIDATION_WINDOWS]
        objective, total = Objective(self.ema.policy, 1, self.mask_padding, torch.float32), 0.0
        for indices in chosen.split(self.batch_size):
            start = generator.get_state()
            for piece in read_pieces(windows, indices, self.team, self.accumulation, self.mask_padding):
                total += len(indices) * objective(piece, generator.set_state(start)).item()
        return self.team.sum(total)[0] / len(chosen)

    def _due(self, *intervals: int) -> bool:
        """The last step is due for everything; an interval of 0 means no other step is."""
        step = self.progress.step
        return step == self.steps or any(every and step % every == 0 for every in intervals)
