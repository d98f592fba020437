"""What a resume needs apart from tensors, and how it knows its data again."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError

from diffpolicy.config.migrations import migrate_progress
from diffpolicy.data.windows import Windows
from diffpolicy.training.checkpoints import FORMAT_VERSION, step_name
from diffpolicy.training.loggers import Record
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import check_version, read_json

WHOLE = "all"


@dataclass
class TrainState:
    """The fields are the keys of `progress.json`."""

    data_digest: str
    """Empty if the data can only be known by its parts."""
    threads: int
    step: int = 0
    seconds: float = 0.0
    unlogged_losses: list[float] = field(default_factory=list)
    record: Record | None = None
    """This step's line of the log, if it gets one."""
    data_parts: dict[str, str] = field(default_factory=dict)
    """Finer than the digest, to say what has changed."""
    cut: str = "1 x 1"
    """Processes and micro-batches."""

    @classmethod
    def at_start(cls, windows: Windows, processes: int, accumulation: int) -> "TrainState":
        contents = {
            f"'{key}'": each.table.fingerprint() for key, each in windows.observed.items() if each.group == "vectors"
        }
        contents = {"the actions": windows.actions.numpy().tobytes()} | contents
        parts = {name: sha256(content).hexdigest()[:16] for name, content in contents.items()}
        parts |= {"frames": str(len(windows.actions)), WHOLE: windows.digest()}
        return cls(parts[WHOLE], torch.get_num_threads(), data_parts=parts, cut=f"{processes} x {accumulation}")

    def resumed_from(self, checkpoint: Path, on_cpu: bool, trims: bool) -> "TrainState":
        """The saved state, if it is of the same data as this fresh one."""
        saved = _read(checkpoint, trims)
        has_same_parts = saved.data_parts.items() <= self.data_parts.items()
        if not (saved.data_digest == self.data_digest if saved.data_digest else has_same_parts):
            raise UserError(
                f"The dataset has changed since this run began: {_data_change(saved.data_parts, self.data_parts)}. "
                "Point data.path at the original data, or start a new run from this one with init_from."
            )
        if saved.cut != self.cut:
            log.warning(f"Processes x accumulation was {saved.cut} and is now {self.cut}, so rounding will differ.")
        elif saved.threads != self.threads and on_cpu:
            log.warning(f"The run used {saved.threads} threads and now has {self.threads}, so rounding will differ.")
        return replace(
            saved, data_digest=self.data_digest, threads=self.threads, cut=self.cut, data_parts=self.data_parts
        )


def _read(checkpoint: Path, trims: bool) -> TrainState:
    stored = read_json(path := checkpoint / "state" / "progress.json")
    check_version(path, stored.pop("format_version", None), FORMAT_VERSION)
    with suppress(TypeError, ValidationError):
        TypeAdapter(TrainState).validate_python(stored)
        if step_name((state := TrainState(**migrate_progress(stored, trims))).step) == checkpoint.name:
            return state
    raise UserError(
        f"{path} is damaged, or is another step's. "
        "Restore it, or move that checkpoint away to resume from the one before."
    )


def _data_change(before: dict[str, str], now: dict[str, str]) -> str:
    if not before:
        return "its episodes or values differ"
    if before.get("frames") != now["frames"]:
        return f"it had {before.get('frames')} frames to train on and now has {now['frames']}"
    changed = [name for name, digest in before.items() if now.get(name) != digest and name != WHOLE]
    return f"the values of {', '.join(changed)} differ" if changed else "its camera frames or episode ends differ"
