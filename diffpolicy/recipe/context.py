"""What a rule chooses from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from diffpolicy.config.design import has_own_transforms
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.waits import find_waits
from diffpolicy.recipe.spacing import spacing_of

DENSE = 0.025  # a spacing between demonstrations


@dataclass(frozen=True)
class Context:
    """`context["train.steps"]` is a setting as the user gave it, or as an earlier rule chose it."""

    settings: dict[str, Any]
    dataset: Dataset
    device: torch.device

    def __getitem__(self, key: str) -> Any:
        section, name = key.split(".")
        return self.settings[section].get(name)

    def __setitem__(self, key: str, value: Any) -> None:
        section, name = key.split(".")
        self.settings[section][name] = value

    @property
    def on_cuda(self) -> bool:
        """MPS gets a CPU's sizes, as a laptop would take most of a day over the others."""
        return self.device.type == "cuda"

    @cached_property
    def spacing(self) -> float:
        return spacing_of(self.dataset.profile)

    @property
    def is_dense(self) -> bool:
        """Whether many episodes pass every position, so that the cameras alone tell their moments apart."""
        return bool(self.observed("frames", "others")) and self.spacing < DENSE

    @cached_property
    def has_cues(self) -> bool:
        """Whether the demonstrations wait for, or react to, something in the observed vectors."""
        return any(each.cues for each in find_waits(self.dataset.profile, self.dataset.profile.trajectories))

    @property
    def has_increments(self) -> bool:
        """Whether the robot is mainly told how to move, rather than where to be."""
        robot = self.dataset.profile.robot
        return len(robot.of_kind("increment")) > len(robot.of_kind("position"))

    @property
    def has_own_transforms(self) -> bool:
        return has_own_transforms(self.settings["transforms"])

    def transforms(self, label: str) -> list[dict[str, Any]]:
        """A rule may give several for its label."""
        chosen = self.settings["transforms"].get(label)
        return chosen if isinstance(chosen, list) else [chosen] if isinstance(chosen, dict) else []

    def observed(self, *groups: str) -> list[KeyInfo]:
        infos = (self.dataset.source.keys[key] for key in self.dataset.obs_keys)
        return [info for info in infos if info.modality.group in groups]


Choice = tuple[Any, str]
"""A value, and the reason to print with it; none for a value that goes without saying."""
Rule = Callable[[Context], Choice]
