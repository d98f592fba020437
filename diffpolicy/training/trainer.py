"""The one trainer. A step's batch, noise and augmentation are functions of the seed and the step's number."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.windows import Batch, Windows
from diffpolicy.policy import Policy
from diffpolicy.policy.compiled import TRACES_WHOLE, are_built_in, compile_training
from diffpolicy.training.batches import Purpose, generator_for, step_indices
from diffpolicy.training.distractors import Distractors
from diffpolicy.training.distributed import Distributed
from diffpolicy.training.ema import Ema
from diffpolicy.training.feed import Feed
from diffpolicy.training.frozen import BATCHES, COST, ENCODING_SHARE, FrozenCameras
from diffpolicy.training.losses import AFTER_DIVERGING, Losses
from diffpolicy.training.neighbours import find_neighbours, with_neighbours
from diffpolicy.training.optimizer import Optimizer
from diffpolicy.training.precision import choose_precision, narrow_camera_products
from diffpolicy.training.state import TrainState
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.tensor_files import read_tensors

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # malloc.h's
MIN_CAPTURED_STEPS = 1000  # fewer do not repay the seconds of tracing
MAX_CAPTURED_PARAMETERS = 10_000_000  # graphs keep memory of their own, which a large policy may not have to spare


class Loss(nn.Module):
    """A policy's loss as the `forward` that DistributedDataParallel needs."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *arguments: Any) -> Tensor:
        return self.policy.compute_loss(*arguments)


class Trainer:
    """Given a `checkpoint`, it continues from there."""

    def __init__(
        self,
        config: TrainConfig,
        policy: Policy,
        windows: Windows,
        distributed: Distributed,
        checkpoint: Path | None = None,
    ) -> None:
        self.config, self.policy, self.windows, self.distributed = config, policy, windows, distributed
        train = config.train
        _keep_freed_memory()
        torch.backends.cudnn.deterministic = True  # or a GPU would not resume exactly
        self.dtype = choose_precision(train.precision, policy)
        self.ema = Ema(policy, config.ema.power, config.ema.max_decay)
        narrow_camera_products(train.precision, policy)  # after the EMA has copied it
        self.frozen = FrozenCameras(policy, windows, config.seed) if train.frozen_share else None
        self.frozen_after = train.steps - int(train.frozen_share * train.steps)
        scales_loss = self.dtype is torch.float16
        self.optimizer = Optimizer(policy, config.optimizer, train.steps, scales_loss, restart=self.frozen_after)
        self.micro_batches = distributed.micro_batches(train.batch_size, train.accumulation, train.mixup)
        text_keys = [key for key, each in policy.spec.observations.items() if each["name"] == "text"]
        self._neighbours = find_neighbours(windows, text_keys) if train.mixup else None
        has_distractors = train.ignore_distractors and text_keys
        self.distractors = Distractors(policy, windows, text_keys[0]) if has_distractors else None
        self.state = TrainState.at_start(windows, distributed.world_size, train.accumulation)
        digests = distributed.all_gather(self.state.data_digest)
        require(len(set(digests)) == 1, "The processes see different data. Give every machine the same dataset.")
        self._loss = distributed.wrap(Loss(policy), policy.device)
        if checkpoint:
            self._restore(checkpoint)
        self.feed = Feed(policy, windows, self.micro_batches, config.data.workers)
        # With several passes, a graph would overwrite gradients that are still needed.
        self.captures = policy.device.type == "cuda" and train.accumulation == distributed.world_size == 1
        self.captures &= self._gains_from_graphs() if train.compile == "auto" else train.compile
        if self.captures or train.compile is True:  # after the EMA and the feed have copied the policy
            compile_training(policy, self.captures, fuses=train.compile is True)
        self._losses = Losses(self.state, distributed, self.optimizer.scaler.is_enabled())

    def _gains_from_graphs(self) -> bool:
        """A GPU waits for a small policy's kernels to be launched. Plugins might not survive being captured."""
        policy, train = self.policy, self.config.train
        return (
            TRACES_WHOLE
            and (train.steps >= MIN_CAPTURED_STEPS or bool(train.minutes))  # whose steps were timed with graphs
            and sum(each.numel() for each in policy.parameters()) < MAX_CAPTURED_PARAMETERS
            and are_built_in([*policy.modules(), *policy.spec.modalities.values()])
            and threading.current_thread() is threading.main_thread()  # PyTorch keeps its graphs by thread
        )

    def load_batch(self, step: int) -> Batch:
        """The whole batch of the step after `step`, with cameras for this process's rows alone."""
        size, seed, load = self.config.train.batch_size, self.config.seed, self.feed.load
        if self.frozen and step >= self.frozen_after:
            size, load = BATCHES * size, self.frozen.load
        if self._neighbours is None:
            return load(step_indices(len(self.windows), size, seed, step))
        halves = step_indices(len(self.windows), (size + 1) // 2, seed, step)
        pairs = with_neighbours(halves, self._neighbours, generator_for(seed, Purpose.NEIGHBOURS, step))
        return load(pairs[:size])

    def train_step(self, batch: Batch) -> float:
        """Returns the whole batch's loss. Nothing waits for a GPU, so there it is the last logged step's."""
        config, state, step = self.config, self.state, self.state.step + 1
        loss_and_norm = self._update(batch, generator_for(config.seed, Purpose.STEP, step), step)
        state.step, state.record = step, None
        self._losses.add(loss_and_norm)
        if step == 1 or self.is_due(config.train.log_every, config.eval.every):
            lr = config.optimizer.lr * self.optimizer.schedule(step)
            state.record = self._losses.record(lr=lr, ema_decay=self.ema.decay(step))
        return self._losses.latest

    def _update(self, batch: Batch, generator: torch.Generator, step: int) -> Tensor:
        """Returns this process's loss and the gradient's norm."""
        train, world_size = self.config.train, self.distributed.world_size
        if self.frozen and step > self.frozen_after:
            batch, draws = self.frozen.complete(batch, generator), 1
            micro_batches = self.distributed.micro_batches(len(batch.actions), train.accumulation, train.mixup)
        else:
            batch, draws, micro_batches = self.feed.to_device(batch), train.noise_draws, self.micro_batches
        batch = self.distractors.shuffled(batch, generator) if self.distractors else batch
        batch = self.policy.preprocessor.transform_batch(batch, generator)
        self.optimizer.zero_grad()
        if self.captures:
            torch.compiler.cudagraph_mark_step_begin()  # or each of a step's graphs would overwrite the one before
        start, losses = generator.get_state(), []
        for rows in micro_batches:
            with self._loss.no_sync() if world_size > 1 and rows != micro_batches[-1] else nullcontext():
                generator.set_state(start)
                share = self._loss(batch, generator, rows, draws, train.mask_padding, self.dtype, train.mixup)
                self.optimizer.backward(share * world_size)  # gradients are averaged over processes, not added
            losses.append(share.detach())
        grad_norm = self.optimizer.clip_gradients()
        self.optimizer.step(step)
        self.ema.update(step)
        return torch.stack([sum(losses[1:], losses[0]), grad_norm])

    @property
    def encoding_work(self) -> float:
        """What encoding the frames for the frozen steps takes, in steps that train the encoders."""
        return ENCODING_SHARE * self.frozen.encodings / self.config.train.batch_size if self.frozen else 0

    def work_until(self, step: int) -> float:
        """In steps that train the encoders, for an estimate of the time that is left."""
        if step <= self.frozen_after:
            return step
        return self.frozen_after + self.encoding_work + COST * (step - self.frozen_after)

    def is_due(self, *intervals: int) -> bool:
        """The last step is due for everything; an interval of 0 means no other step is."""
        step = self.state.step
        return step == self.config.train.steps or any(every and step % every == 0 for every in intervals)

    def state_dicts(self) -> dict[str, dict[str, Tensor]]:
        """What a resume needs besides the EMA's weights."""
        self._losses.read()
        require(
            all(values.isfinite().all() for values in self.policy.parameters())
            and not any(values.isnan().any() for values in self.policy.buffers()),  # a mask may hold infinities
            f"Step {self.state.step} left weights that are not finite, so training stopped. {AFTER_DIVERGING}",
        )
        return {"model": self.policy.state_dict(), "optimizer": self.optimizer.state_dict()}

    def _restore(self, checkpoint: Path) -> None:
        self.state = self.state.resumed_from(checkpoint, self.policy.device.type == "cpu", self.config.data.trim_idle)
        try:
            self.policy.load_state_dict(read_tensors(checkpoint / "state" / "model.safetensors"))
            self.ema.policy.load_state_dict(read_tensors(checkpoint / "policy" / "model.safetensors"))
        except RuntimeError as error:
            raise UserError(
                f"The model has changed since {checkpoint} was saved. {str(error).splitlines()[1].strip()[:300]}\n"
                "Go back to the code that trained it, or start a new run."
            ) from error
        self.optimizer.load_state_dict(read_tensors(checkpoint / "state" / "optimizer.safetensors"))


@contextmanager
def isolated_from_caller() -> Iterator[None]:
    """The caller keeps its random state and cuDNN's setting, and may have gradients turned off."""
    was_deterministic = torch.backends.cudnn.deterministic
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.backends.cudnn.deterministic = was_deterministic


def _keep_freed_memory() -> None:
    """Otherwise glibc hands a step's buffers back to the system, and a fifth of the next goes on faulting them in."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in ((M_MMAP_THRESHOLD, 32 << 20), (M_TRIM_THRESHOLD, 256 << 20)):
            ctypes.CDLL(None).mallopt(option, size)
