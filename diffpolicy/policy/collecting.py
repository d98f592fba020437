"""Runs the trials that `improve` learns from and judges by. Axes: E earlier episodes, G joined features."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffpolicy.data.outcomes import CANDIDATE, EXPLORING
from diffpolicy.policy.io.storage import find_policy, load_policy
from diffpolicy.policy.policy import Policy
from diffpolicy.utils.console import log
from diffpolicy.utils.random import new_generator
from diffpolicy.utils.tensor_files import read_tensors

SEEDS = range(1_000_000, 1_000_000 + 2**30)  # above those of demonstrations, tests and development
STARTS = "starts"  # among an improvement's experience
SPREAD, OUTWARD = 0.2, 0.2  # of the starts' deviation, and of a start's distance from their mean


class Nudge:
    """Makes a policy act, for a whole episode, as if it had begun somewhat elsewhere.

    Noise on actions averages out, and a policy steers against it. One with few demonstrations follows an object only
    part of the way to where it lies, so the offset leans away from the average start.
    """

    def __init__(self, starts_EG: Tensor, seed: int) -> None:
        self._mean = starts_EG.mean(0)
        self._offset: Tensor | None = None
        weights = torch.randn(len(starts_EG), generator=new_generator(seed ^ 0x5EED)) / len(starts_EG) ** 0.5
        self._draw = weights @ (starts_EG - self._mean)  # varies as the starts do

    def __call__(self, features_G: Tensor) -> Tensor:
        if self._offset is None:
            self._offset = (SPREAD * self._draw + OUTWARD * (features_G.cpu() - self._mean)).to(features_G)
        return features_G + self._offset


@dataclass(frozen=True)
class Collector:
    """Says how the episode with each seed is run."""

    is_candidate: bool = False
    is_altered: bool = False
    """Whether the policy's saved settings were overridden, so that no trial shows how good it is."""
    starts: Tensor | None = None
    """(E,G). With these, every other seed explores."""

    def nudge(self, seed: int) -> Nudge | None:
        return Nudge(self.starts, seed) if self.starts is not None and seed % 2 else None

    def flags(self, seed: int) -> dict[str, bool]:
        flags = {CANDIDATE: self.is_candidate, EXPLORING: self.is_altered or self.nudge(seed) is not None}
        return {name: True for name, is_set in flags.items() if is_set}


AS_IT_IS = Collector()


def load_for_trials(
    path: str | Path, device: str, collects: bool, **changes: Mapping[str, Any]
) -> tuple[Policy, Collector]:
    """With `collects`, the candidate that `improve` left beside the policy, if there is one."""
    folder, starts = find_policy(path), None
    if collects and (beside := folder.resolve().with_name(CANDIDATE)).is_dir() and _is_in_checkpoint(beside):
        folder, starts = beside, read_tensors(beside.with_name("state") / "experience.safetensors").get(STARTS)
        log.info("Collects  with the run's candidate" + ", exploring in half of the episodes" * (starts is not None))
    collector = Collector(is_candidate(folder), any(changes.values()), starts)
    return load_policy(folder, device, **changes), collector


def is_candidate(policy_folder: Path) -> bool:
    return policy_folder.resolve().name == CANDIDATE and _is_in_checkpoint(policy_folder.resolve())


def _is_in_checkpoint(policy_folder: Path) -> bool:
    return (policy_folder.with_name("state") / "experience.safetensors").exists()
