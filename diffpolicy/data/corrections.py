"""Demonstrations together with rollouts, of which only the frames where a person had taken over are imitated."""

import torch
from torch import Tensor

from diffpolicy.data.tables import Table
from diffpolicy.data.windows import PER_WINDOW, Windows


class JoinedTable(Table):
    def __init__(self, first: Table, second: Table, first_frames: int) -> None:
        self._first, self._second, self._first_frames = first, second, first_frames

    def gather(self, frames_BT: Tensor, rows: slice = slice(None)) -> Tensor:
        is_first = frames_BT[:, 0] < self._first_frames
        parts = (self._first, frames_BT[is_first]), (self._second, frames_BT[~is_first] - self._first_frames)
        values = torch.cat([table.gather(frames) for table, frames in parts if len(frames)])
        return values[(~is_first).argsort(stable=True).argsort()]

    def fingerprint(self) -> bytes:
        return self._first.fingerprint() + self._second.fingerprint()

    def load(self) -> None:
        self._first.load()
        self._second.load()


class WithCorrections(Windows):
    """`windows`, and `repeats` times each window of `rollouts` whose newest frame is `taken_over` (frames,).

    The policy's own actions count as padding.
    """

    def __init__(self, windows: Windows, rollouts: Windows, taken_over: Tensor, repeats: int) -> None:
        vars(self).update(vars(windows))
        frames = len(windows.actions)
        self.actions = torch.cat([windows.actions, rollouts.actions])
        self.imitated = torch.cat([getattr(windows, "imitated", torch.ones(frames, dtype=torch.bool)), taken_over])
        self.observed = {
            key: each._replace(table=JoinedTable(each.table, rollouts.observed[key].table, frames))
            for key, each in windows.observed.items()
        }
        chosen = taken_over[rollouts._newest].nonzero()[:, 0].repeat(repeats)
        for name in PER_WINDOW:
            setattr(self, name, torch.cat([getattr(windows, name), frames + getattr(rollouts, name)[chosen]]))
        self._holds = torch.cat([windows._holds, rollouts._holds[chosen]])

    def frame_numbers(self, indices: Tensor, offsets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        frames, is_real = super().frame_numbers(indices, offsets)
        return frames, is_real & self.imitated[frames]
