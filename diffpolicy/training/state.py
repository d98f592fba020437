"""What a resume needs apart from tensors, and how it knows its data again."""

from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError

from diffpolicy.data.windows import Windows
from diffpolicy.training.checkpoints import read_progress, step_name
from diffpolicy.training.loggers import Record
from diffpolicy.utils.errors import UserError


@dataclass
class Progress:
    data_digest: str
    threads: int
    step: int = 0
    seconds: float = 0.0
    unlogged_losses: list[float] = field(default_factory=list)
    record: Record | None = None
    """This step's line of the log, if it gets one."""
    data_parts: dict[str, str] = field(default_factory=dict)
    """Finer than the digest, to say what has changed."""
    cut: str = "1 x 1"
    """Processes and accumulation steps."""

    @classmethod
    def at_start(cls, windows: Windows, processes: int, accumulation: int) -> "Progress":
        tables = {"the actions": windows.actions} | {f"'{key}'": table for key, table in windows.vectors.items()}
        parts = {name: sha256(table.numpy().tobytes()).hexdigest()[:16] for name, table in tables.items()}
        parts["frames"] = str(len(windows.actions))
        return cls(windows.digest(), torch.get_num_threads(), data_parts=parts, cut=f"{processes} x {accumulation}")

    @classmethod
    def saved_in(cls, checkpoint: Path) -> "Progress":
        stored = read_progress(checkpoint)
        try:
            TypeAdapter(cls).validate_python(stored)
            progress = cls(**stored)
        except (TypeError, ValidationError):
            progress = None
        if progress is None or step_name(progress.step) != checkpoint.name:
            raise UserError(
                f"{checkpoint / 'state' / 'progress.json'} is damaged, or is another step's. "
                "Restore it, or move that checkpoint away to resume from the one before."
            )
        return progress

    def data_change(self, now: "Progress") -> str | None:
        if self.data_digest == now.data_digest:
            return None
        if not self.data_parts:
            return "its episodes or values differ"
        if (before := self.data_parts.get("frames")) != (after := now.data_parts["frames"]):
            return f"it had {before} frames to train on and now has {after}"
        changed = [name for name, digest in now.data_parts.items() if self.data_parts.get(name) != digest]
        return f"the values of {', '.join(changed)} differ" if changed else "its camera frames or episode ends differ"
