"""Loads batches ahead of time, and brings them to a CUDA GPU without making it or the host wait."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from itertools import count
from typing import Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from diffpolicy.data.resident import resident, resident_bytes
from diffpolicy.data.windows import Batch, Windows
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import loss_batch
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import gist
from diffpolicy.utils.random import new_generator
from diffpolicy.utils.transfers import pinned_like, upload

RESIDENT_SHARE = 0.25  # of the GPU's free memory
STREAMING_WORKERS = 4


def prefetch(load: Callable[[int], Batch], first_step: int, workers: int) -> Generator[Batch, None, None]:
    """`load` of each step in turn. Worker threads read ahead, which pays when frames come from a disk."""
    if not workers:
        yield from map(load, count(first_step))
    with ThreadPoolExecutor(workers) as pool:
        ahead = deque(pool.submit(load, first_step + offset) for offset in range(workers))
        for step in count(first_step + workers):
            ahead.append(pool.submit(load, step))
            yield ahead.popleft().result()


class Feed:
    """Cameras are defined for this process's `micro_batches` alone."""

    def __init__(self, policy: Policy, windows: Windows, micro_batches: list[slice], workers: int) -> None:
        self._policy, self._device, self._windows = policy, policy.device, windows
        self._rows = slice(micro_batches[0].start, micro_batches[-1].stop)
        self.route: Literal["host", "streamed", "resident"] = "host"
        if self._device.type == "cuda" and (fault := self._choose_route(micro_batches[0])):
            self.route, self._windows = "host", windows
            log.warning(f"Batches are transformed on the CPU and sent piece by piece, which is slower: {fault}.")
        self.workers = {"host": workers, "streamed": workers or STREAMING_WORKERS, "resident": 0}[self.route]
        """Threads that should call `load` ahead of time."""

    def load(self, indices: Tensor) -> Batch:
        indices = upload(indices, self._device) if self.route == "resident" else indices
        batch = loss_batch(self._policy, self._windows, indices, self._rows)
        return self._copied(batch, lambda values: pinned_like(values, self._device))

    def to_device(self, batch: Batch) -> Batch:
        return self._copied(batch, lambda values: torch.empty_like(values, device=self._device))

    def _copied(self, batch: Batch, new_like: Callable[[Tensor], Tensor]) -> Batch:
        if self.route != "streamed":
            return batch

        def copy(values: Tensor, rows: slice = slice(None)) -> Tensor:
            copied = new_like(values)
            copied[rows].copy_(values[rows], non_blocking=True)
            return copied

        frames, others = tree_map(lambda values: copy(values, self._rows), (batch.frames, batch.others))
        rest = tree_map(copy, vars(replace(batch, frames={}, others={})))
        return replace(Batch(**rest), frames=frames, others=others)

    def _choose_route(self, first_rows: slice) -> str:
        """Choose a route, and say what is wrong with it. A plugin may take it for granted that batches are on a CPU."""
        windows = self._windows
        indices = torch.randint(len(windows), (self._rows.stop,), generator=new_generator(0))
        try:
            fits = resident_bytes(windows) <= RESIDENT_SHARE * torch.cuda.mem_get_info(self._device)[0]
            self.route, self._windows = ("resident", resident(windows, self._device)) if fits else ("streamed", windows)
            batch = self._policy.preprocessor.transform_batch(self.to_device(self.load(indices)), new_generator(0))
            with torch.no_grad():  # on a copy, or BatchNorm would learn from it
                deepcopy(self._policy).compute_loss(batch, new_generator(0), first_rows)
        except (RuntimeError, TypeError) as error:
            return gist(error)
        return ""
