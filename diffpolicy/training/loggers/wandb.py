from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from diffpolicy.errors import UserError
from diffpolicy.registry import LOGGERS
from diffpolicy.training.loggers.logger import Logger, Record


@LOGGERS.register("wandb")
class WandbLogger(Logger):
    def __init__(
        self,
        run_dir: Path,
        run_id: str,
        step: int,
        config: dict[str, Any],
        project: str,
        entity: str | None,
        mode: Literal["online", "offline"] | None,
    ) -> None:
        import wandb

        self._video = wandb.Video
        try:
            self._run = wandb.init(
                project=project,
                entity=entity,
                mode=mode,
                id=run_id,
                name=run_dir.resolve().name,
                resume="allow",
                dir=run_dir,
                config=config,
            )
        except wandb.Error as error:
            raise UserError(f"wandb did not start: {error}\nRun `wandb login`, or add logger.mode=offline.") from error

    def log(self, record: Record, videos: Sequence[Path]) -> None:
        films = {"rollouts": [self._video(str(v), caption=v.stem, format="mp4") for v in videos]} if videos else {}
        self._run.log(record | films, step=int(record["step"]), commit=True)

    def close(self) -> None:
        self._run.finish()
