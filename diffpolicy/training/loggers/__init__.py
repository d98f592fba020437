"""Dashboards that receive a copy of the local log."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffpolicy.registry import LOGGERS

Record = dict[str, float]
"""Metrics by name, `step` among them."""


@LOGGERS.register("local")
class Logger:
    """Sends nothing anywhere. `run_id` stays the same when a run is resumed from `step`."""

    def __init__(self, run_dir: Path, run_id: str, step: int, config: dict[str, Any]) -> None:
        pass

    def log(self, record: Record, videos: Sequence[Path]) -> None:
        pass

    def close(self) -> None:
        pass
