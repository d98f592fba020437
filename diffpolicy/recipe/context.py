"""What a rule chooses from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from diffpolicy.data.dataset import Dataset
from diffpolicy.data.keys import KeyInfo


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
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    def observed(self, *groups: str) -> list[KeyInfo]:
        infos = (self.dataset.source.keys[key] for key in self.dataset.obs_keys)
        return [info for info in infos if info.modality.group in groups]

    def steps_in(self, seconds: float) -> int:
        return max(1, round(seconds * self.dataset.profile.fps))


Choice = tuple[Any, str]
"""A value, and the reason to print with it; none for a value that goes without saying."""
Rule = Callable[[Context], Choice]
