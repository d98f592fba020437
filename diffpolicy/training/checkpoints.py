"""A run's checkpoints: `policy/` holds the averaged weights, `state/` what a resume needs besides."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from diffpolicy.data.outcomes import CANDIDATE
from diffpolicy.evaluation.report import Report
from diffpolicy.policy import Policy
from diffpolicy.policy.io.model_card import Facts, add_result
from diffpolicy.policy.io.storage import list_checkpoints, save_policy
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import remove_folder, staged, write_json
from diffpolicy.utils.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 2
POLICY_FILES = ("policy/config.json", "state/progress.json", "policy/model.safetensors")
FILES = (*POLICY_FILES, "state/model.safetensors", "state/optimizer.safetensors")


@dataclass
class Checkpoints:
    run_dir: Path
    keep_last: int
    keep_best: int
    facts: Facts = field(default_factory=dict)
    """For the policies' model cards."""

    def newest(self) -> Path | None:
        return next(reversed(list_checkpoints(self.run_dir).values()), None)

    def save(
        self,
        step: int,
        policy: Policy,
        tensors: Mapping[str, dict[str, Tensor]],
        progress: Mapping[str, Any],
        candidate: Policy | None = None,
    ) -> None:
        folder = self.run_dir / "checkpoints" / step_name(step)
        try:
            with staged(folder) as draft:
                save_policy(policy, draft / "policy", {**self.facts, "Training steps": step})
                if candidate:
                    save_policy(candidate, draft / CANDIDATE, self.facts)
                write_json(draft / "state" / "progress.json", {"format_version": FORMAT_VERSION, **progress})
                for name, state in tensors.items():
                    write_tensors(draft / "state" / f"{name}.safetensors", state)
        except OSError as error:
            raise UserError(
                f"Cannot save {folder}: {error.strerror or error}. Earlier checkpoints are intact. "
                "Free some space or move the run folder, then resume."
            ) from error

    def add_results(self, step: int, policy: Policy, results: Mapping[str, float], report: Report | None) -> None:
        """Put them on the policy's model card."""
        folder = self.run_dir / "checkpoints" / step_name(step) / "policy"
        sampling = {"inference steps": policy.process.inference_steps, "action steps": policy.n_action_steps}
        if report:
            report.add_to_card(folder, policy)
        if errors := {name.replace("_", " "): f"{v:.3g}" for name, v in results.items() if name.endswith("_error")}:
            add_result(folder, policy, {"episodes": "held out in training", **sampling}, errors)

    def prune(self, checkpoint_scores: Mapping[int, float]) -> None:
        """Keep the newest few, and the few whose steps score highest."""
        saved = list_checkpoints(self.run_dir)
        ranked = sorted(
            (step for step in saved if step in checkpoint_scores), key=lambda step: (-checkpoint_scores[step], -step)
        )
        for step in saved.keys() - {*list(saved)[-self.keep_last :], *ranked[: self.keep_best]}:
            remove_folder(saved[step])

    def rename_damaged_after(self, step: int) -> None:
        """Rename the damaged checkpoints that a resume from `step` passed over. Nothing in them is deleted."""
        for folder in (folder for later, folder in list_checkpoints(self.run_dir).items() if later > step):
            names = (folder.with_name(f"damaged_{folder.name}{f'_{n}' * (n > 1)}") for n in count(1))
            log.warning(f"The damaged checkpoint is now {folder.rename(next(n for n in names if not n.exists()))}.")


def newest_intact(run_dir: Path, files: Sequence[str] = FILES) -> Path | None:
    """The checkpoint to resume from, if the run has any."""
    faults: list[str] = []
    for checkpoint in reversed(list_checkpoints(run_dir).values()):
        if not (fault := next(filter(None, (_fault(checkpoint / name) for name in files)), None)):
            if faults:
                log.warning(f"{', '.join(faults)}. Falling back to {checkpoint}.")
            return checkpoint
        faults.append(fault)
    require(not faults, f"No checkpoint is whole: {', '.join(faults[:3])}. Restore one from a copy, or start anew.")
    return None


def step_name(step: int) -> str:
    return f"step_{step:08d}"


def _fault(path: Path) -> str | None:
    """A file that cannot be opened, for want of permission say, is not damaged: that error stops the resume."""
    try:
        with path.open("rb") as file:
            _ = json.load(file) if path.suffix == ".json" else read_tensors(path)
    except FileNotFoundError:
        return f"{path} is missing"
    except ValueError:
        return f"{path} is cut short or damaged"
    return None
