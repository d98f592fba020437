"""Windows that are cut on a GPU, from a dataset that is small enough to stay there."""

import copy

import torch
from torch import Tensor

from diffpolicy.data.tables import Table
from diffpolicy.data.windows import Windows

BLOCK_BYTES = 64 << 20  # read at a time, so that the host never holds a whole camera


class ResidentTable(Table):
    def __init__(self, table: Table, frames: int, device: torch.device) -> None:
        self._table, first = table, _first_frame(table)
        self._values = torch.empty(frames, *first.shape, dtype=first.dtype, device=device)
        step = max(1, BLOCK_BYTES // first.nbytes)
        for numbers, block in zip(torch.arange(frames).split(step), self._values.split(step), strict=True):
            block.copy_(table.gather(numbers[:, None])[:, 0])

    def gather(self, frames_BT: Tensor, rows: slice = slice(None)) -> Tensor:
        return self._values[frames_BT]

    def fingerprint(self) -> bytes:
        return self._table.fingerprint()


def resident_bytes(windows: Windows) -> int:
    frame = sum(_first_frame(observed.table).nbytes for observed in windows.observed.values())
    return len(windows.actions) * frame + sum(values.nbytes for values in _tensors(windows).values())


def resident(windows: Windows, device: torch.device) -> Windows:
    """A copy whose `batch` takes indices on the device, and gives tensors there."""
    moved = copy.copy(windows)
    vars(moved).update({name: values.to(device) for name, values in _tensors(windows).items()})
    moved.observed = {
        key: observed._replace(table=ResidentTable(observed.table, len(windows.actions), device))
        for key, observed in windows.observed.items()
    }
    return moved


def _tensors(windows: Windows) -> dict[str, Tensor]:
    return {name: values for name, values in vars(windows).items() if isinstance(values, Tensor)}


def _first_frame(table: Table) -> Tensor:
    return table.gather(torch.zeros(1, 1, dtype=torch.long))[0, 0]
