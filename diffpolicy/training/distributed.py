"""The processes that train one policy together. Without a launcher such as torchrun, there is one."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from diffpolicy.evaluation.rollout import Episode
from diffpolicy.utils.console import log, silenced
from diffpolicy.utils.device import cuda_fault
from diffpolicy.utils.errors import UserError, gist, require

# A process that dies closes its sockets, which the others notice at once. These bound the wait for a silent machine.
STEP_TIMEOUT = timedelta(minutes=10)
WAIT_TIMEOUT = timedelta(hours=3)  # for whichever is filling the cache, saving or evaluating
WRONG_INTERFACE = (
    "If machines cannot connect, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to a shared interface, as eth0."
)


@dataclass(frozen=True)
class Distributed:
    rank: int = 0
    world_size: int = 1
    _group: Any = None

    @property
    def is_main(self) -> bool:
        """Only this process prints, or touches the run folder."""
        return self.rank == 0

    def all_gather(self, message: Any) -> list[Any]:
        """Every process's message, by rank, once all have got here. Sent as JSON, since torch would pickle it."""
        if self.world_size == 1:
            return [message]
        content = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        lengths = [int(length) for length in self._gather(torch.tensor([len(content)]))]
        envelope = torch.full((max(lengths),), ord(" "), dtype=torch.uint8)
        envelope[: len(content)] = content
        return [json.loads(received.numpy().tobytes()) for received in self._gather(envelope)]

    def broadcast(self, message: Any) -> Any:
        """Rank 0's."""
        return self.all_gather(message)[0]

    def barrier(self) -> None:
        self.all_gather(None)

    def micro_batches(self, batch_size: int, accumulation: int, in_pairs: bool = False) -> list[slice]:
        """This process's rows of a batch, in up to `accumulation` parts. `in_pairs` never parts rows 2n and 2n + 1."""
        size = 2 if in_pairs else 1
        own = np.array_split(np.arange(0, batch_size, size), self.world_size)[self.rank]
        parts = filter(len, np.array_split(own, accumulation))
        return [slice(int(starts[0]), min(int(starts[-1]) + size, batch_size)) for starts in parts]

    def all_reduce(self, *numbers: float) -> list[float]:
        """Each one's sum over the processes."""
        if self.world_size == 1:
            return list(numbers)
        totals = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def wrap(self, module: nn.Module, device: torch.device) -> Any:
        """`module`, with its gradients averaged over the processes while they are computed."""
        if self.world_size == 1:
            return module
        group = dist.new_group(backend="nccl", timeout=STEP_TIMEOUT) if device.type == "cuda" else None
        # A micro-batch may leave a network out, such as one that learns from a few rows only. When none is
        # left out, torch prints a warning that cannot be filtered; a parameter that nothing uses prevents it.
        if device.type != "cuda":  # where an unused parameter makes every step wait for the GPU
            module.register_parameter("spare", nn.Parameter(torch.zeros(1, device=device)))
        return DistributedDataParallel(module, process_group=group, find_unused_parameters=True)

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Take rank 0's, since BatchNorm's statistics differ with the rows that each process saw."""
        for buffer in module.buffers() if self.world_size > 1 else ():
            shared = buffer.cpu().contiguous()
            dist.broadcast(shared, 0, group=self._group)
            buffer.copy_(shared)

    def share_rollouts(
        self, roll_out: Callable[[Sequence[int]], list[Episode]], seeds: Sequence[int]
    ) -> list[Episode] | None:
        """Each process rolls out some of the seeds. Rank 0 gets all the episodes, in order."""
        if self.world_size == 1:
            return roll_out(seeds)
        own = roll_out(seeds[self.rank :: self.world_size]) if self.rank < len(seeds) else []
        shares = self.all_gather([asdict(e) | {"actions": np.asarray(e.actions).tolist()} for e in own])
        ordered = (shares[number % self.world_size][number // self.world_size] for number in range(len(seeds)))
        episodes = [Episode(**e | {"actions": list(np.array(e["actions"], np.float32))}) for e in ordered]
        return episodes if self.is_main else None

    def check_batch(self, batch_size: int, in_pairs: bool) -> None:
        require(
            len(range(0, batch_size, 2 if in_pairs else 1)) >= self.world_size,
            f"train.batch_size={batch_size} is the batch of all {self.world_size} processes together. Raise it.",
        )

    def claim_device(self, name: str) -> None:
        """Make `cuda` mean this process's own GPU."""
        if self.world_size == 1 or name == "cpu":
            return
        require(
            name in ("auto", "cuda") and not torch.backends.mps.is_available(),
            f"{self.world_size} processes cannot share device={name}. Use device=cuda, which gives each its own GPU "
            "(choose them with CUDA_VISIBLE_DEVICES), or device=cpu.",
        )
        if gpus := torch.cuda.device_count():
            here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            bound_by_slurm = gpus == 1 and "TORCHELASTIC_RUN_ID" not in os.environ
            require(here <= gpus or bound_by_slurm, f"This machine has {gpus} GPUs for {here} processes. Start fewer.")
            own = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
            fault = cuda_fault(own)  # falling back to the CPU would part this process from the others
            require(not fault, f"Process {self.rank} cannot use {own}. {fault}")
            torch.cuda.set_device(own)

    def _gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        received = [torch.empty_like(own) for _ in range(self.world_size)]
        dist.all_gather(received, own, group=self._group)
        return received


class PeerLost(UserError):
    """Tearing down a process group whose peer has died can hang, so the process should end without doing so."""


@contextmanager
def exit_if_peer_lost() -> Iterator[None]:
    """For commands. Nor does submitit then get a result, which would tell it that a job being requeued is over."""
    try:
        yield
    except PeerLost as error:  # the log is closed and the lock released, and `error` keeps the groups alive
        with suppress(OSError):
            sys.stdout.flush()
        with suppress(OSError):
            log.error(error)
        os._exit(2)


@contextmanager
def process_group() -> Iterator[Distributed]:
    """The processes that `WORLD_SIZE`, `RANK`, `MASTER_ADDR` and `MASTER_PORT` describe."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield Distributed()
        return
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=STEP_TIMEOUT))
    except (ValueError, dist.DistError) as error:
        raise UserError(
            f"WORLD_SIZE={os.environ['WORLD_SIZE']} is set, but the processes could not connect: {gist(error)}\n"
            f"Start them with torchrun, or unset WORLD_SIZE. {WRONG_INTERFACE}"
        ) from error
    # torchrun's store outlives a restart, and still holds the addresses of the processes that died.
    store = dist.PrefixStore(f"attempt_{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    is_lost = False
    try:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=STEP_TIMEOUT)
        distributed = Distributed(rank, size, dist.new_group(timeout=WAIT_TIMEOUT))
        with silenced(not distributed.is_main):
            yield distributed
    except RuntimeError as error:
        is_lost = isinstance(error, dist.DistError) or "gloo" in str(error).lower()  # gloo's errors have no class
        if not is_lost:
            raise
        raise PeerLost(
            f"Process {rank} of {size} lost touch with another, whose own message, if any, says why. "
            f"Saved checkpoints are intact. {WRONG_INTERFACE}\n({gist(error)})"
        ) from error
    finally:
        if dist.is_initialized() and not is_lost:
            dist.destroy_process_group()
