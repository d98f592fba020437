"""The losses of the latest steps. They wait on the device, since reading one makes the host wait for a GPU."""

import math

import torch
from torch import Tensor

from diffpolicy.training.distributed import Distributed
from diffpolicy.training.loggers import Record
from diffpolicy.training.state import TrainState
from diffpolicy.utils.errors import require

AFTER_DIVERGING = (
    "Earlier checkpoints are intact. Start a new run with a lower optimizer.lr and optimizer.muon_lr; "
    "init_from=RUN_DIR keeps what this one had learnt."
)


class Losses:
    """With `is_scaled`, a gradient that overflows only skips its step."""

    def __init__(self, state: TrainState, distributed: Distributed, is_scaled: bool) -> None:
        self._state, self._distributed, self._is_scaled = state, distributed, is_scaled
        self._unread: list[Tensor] = []
        self.latest = self._grad_norm = math.nan

    def add(self, loss_and_norm: Tensor) -> None:
        """Of the step that the state is at."""
        self._unread.append(loss_and_norm)
        if loss_and_norm.is_cpu:
            self.read()

    def read(self) -> None:
        """Every process calls it. Stops the run at the first step that diverged."""
        if not self._unread:
            return
        shares, norms = torch.stack(self._unread, dim=1).tolist()
        self._unread.clear()
        losses = self._distributed.all_reduce(*shares)
        for step, (loss, norm) in enumerate(zip(losses, norms, strict=True), self._state.step + 1 - len(losses)):
            require(
                math.isfinite(loss) and (math.isfinite(norm) or self._is_scaled),
                f"At step {step} the loss is {loss} and its gradient's norm {norm}, so training stopped. "
                + AFTER_DIVERGING,
            )
        self._state.unlogged_losses += losses
        self.latest, self._grad_norm = losses[-1], norms[-1]

    def record(self, **rates: float) -> Record:
        """This step's line of the log."""
        self.read()
        state, losses, self._state.unlogged_losses = self._state, self._state.unlogged_losses, []
        record = {"step": state.step, "loss": sum(losses) / len(losses), **rates, "seconds": round(state.seconds, 2)}
        return record | ({"grad_norm": self._grad_norm} if math.isfinite(self._grad_norm) else {})  # JSON has no inf
