"""The log that every run keeps: `metrics.jsonl`, one object per logged step."""

import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from diffpolicy.training.loggers import Logger, Record
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import write_text


class MetricsLog:
    """Opening it drops torn lines, and lines after `last_step`, which a resumed run will write again."""

    def __init__(self, run_dir: Path, last_step: int, logger: Logger) -> None:
        self.path = run_dir / "metrics.jsonl"
        self.logger: Logger | None = logger
        self.records = [record for record in read_metrics(run_dir) if record["step"] <= last_step]
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in self.records))

    def add(self, record: Record, videos: Sequence[Path] = ()) -> None:
        record = {name: value for name, value in record.items() if math.isfinite(value)}  # JSON has no NaN
        self.records.append(record)
        size = self.path.stat().st_size
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            os.truncate(self.path, size)  # a full disk may have taken part of the line
            raise UserError(f"Cannot write {self.path}: {error.strerror}. Free some space, then resume.") from error
        self._to_dashboard(lambda logger: logger.log(record, videos))

    def sync(self) -> None:
        """Before a checkpoint, since a resume will not write the lines before it again."""
        with self.path.open("ab") as file:
            os.fsync(file)

    def close(self) -> None:
        self._to_dashboard(lambda logger: logger.close())

    def series(self, name: str) -> dict[int, float]:
        return {int(record["step"]): record[name] for record in self.records if name in record}

    def checkpoint_scores(self) -> dict[int, float]:
        """How good each evaluated step is, by the most telling measure that the run has. Higher is better."""
        errors = self.series("action_error") or self.series("val_loss")
        return self.series("score") or {step: -error for step, error in errors.items()}

    def _to_dashboard(self, action: Callable[[Logger], None]) -> None:
        """It only gets a copy, so no failure of its own may cost any training."""
        try:
            if self.logger:
                action(self.logger)
        except Exception as error:
            log.warning(
                f"{type(self.logger).__name__} failed and gets no more: {error!r}. {self.path} still has everything."
            )
            self.logger = None


def read_metrics(run_dir: Path) -> list[Record]:
    path, records = run_dir / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and isinstance(record.get("step"), int):
                records.append(record)
    return records
