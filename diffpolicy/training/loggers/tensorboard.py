from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffpolicy.registry import LOGGERS
from diffpolicy.training.loggers import Logger, Record
from diffpolicy.utils.errors import import_extra


@LOGGERS.register("tensorboard")
class TensorBoardLogger(Logger):
    def __init__(self, run_dir: Path, run_id: str, step: int, config: dict[str, Any]) -> None:
        import_extra("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(run_dir / "tensorboard", purge_step=step + 1 if step else None)

    def log(self, record: Record, videos: Sequence[Path]) -> None:
        for name, value in record.items():
            if name != "step":
                self._writer.add_scalar(name, value, record["step"])

    def close(self) -> None:
        self._writer.close()
