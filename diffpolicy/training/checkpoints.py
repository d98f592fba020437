"""A run's checkpoints: `policy/` holds the averaged weights, `state/` what a resume needs besides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from diffpolicy.files import read_versioned_json, remove_folder, staged, write_json
from diffpolicy.policy import Policy
from diffpolicy.policy.storage import list_checkpoints, read_tensors, save_policy, write_tensors

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, run_dir: Path, keep_last: int, keep_best: int) -> None:
        self.run_dir, self.keep_last, self.keep_best = run_dir, keep_last, keep_best

    def newest(self) -> Path | None:
        return next(reversed(list_checkpoints(self.run_dir).values()), None)

    def save(
        self, step: int, policy: Policy, tensors: Mapping[str, dict[str, Tensor]], progress: Mapping[str, Any]
    ) -> None:
        with staged(self.run_dir / "checkpoints" / step_name(step)) as draft:
            save_policy(policy, draft / "policy")
            write_json(draft / "state" / "progress.json", {"format_version": FORMAT_VERSION, **progress})
            for name, state in tensors.items():
                write_tensors(draft / "state" / f"{name}.safetensors", state)

    def prune(self, merits: Mapping[int, float]) -> None:
        """Keep the newest few, and the few whose steps have the highest merit."""
        saved = list_checkpoints(self.run_dir)
        ranked = sorted((step for step in saved if step in merits), key=lambda step: (-merits[step], -step))
        for step in saved.keys() - {*list(saved)[-self.keep_last :], *ranked[: self.keep_best]}:
            remove_folder(saved[step])


def step_name(step: int) -> str:
    return f"step_{step:08d}"


def read_progress(checkpoint: Path) -> dict[str, Any]:
    return read_versioned_json(checkpoint / "state" / "progress.json", FORMAT_VERSION)


def read_state(checkpoint: Path, name: str) -> dict[str, Tensor]:
    return read_tensors(checkpoint / "state" / f"{name}.safetensors")
