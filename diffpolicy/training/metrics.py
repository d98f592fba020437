"""The log that every run keeps: `metrics.jsonl`, one object per logged step."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from diffpolicy.files import write_text
from diffpolicy.training.loggers import Logger, Record


class MetricsLog:
    """Opening it drops torn lines, and lines after `last_step`, which a resumed run will write again."""

    def __init__(self, run_dir: Path, last_step: int, logger: Logger) -> None:
        self.path, self.logger = run_dir / "metrics.jsonl", logger
        self.records = [record for record in read_metrics(run_dir) if record["step"] <= last_step]
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in self.records))

    def add(self, record: Record, videos: Sequence[Path] = ()) -> None:
        self.records.append(record)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
        self.logger.log(record, videos)

    def series(self, name: str) -> dict[int, float]:
        return {int(record["step"]): record[name] for record in self.records if name in record}

    def merits(self) -> dict[int, float]:
        """How good each evaluated step is, by the most telling measure that the run has. Higher is better."""
        errors = self.series("action_error") or self.series("val_loss")
        return self.series("score") or {step: -error for step, error in errors.items()}


def read_metrics(run_dir: Path) -> list[Record]:
    path, records = run_dir / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            records.append(json.loads(line))
    return records
