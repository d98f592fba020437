from collections.abc import Sequence
from functools import partial
from pathlib import Path
from shlex import quote
from typing import Any, Literal

from diffpolicy.registry import LOGGERS
from diffpolicy.training.loggers import Logger, Record
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError

SECONDS_TO_FINISH = 120


@LOGGERS.register("wandb")
class WandbLogger(Logger):
    def __init__(
        self,
        run_dir: Path,
        run_id: str,
        step: int,
        config: dict[str, Any],
        project: str = "diffpolicy",
        entity: str | None = None,
        mode: Literal["online", "offline"] | None = None,  # null leaves it to WANDB_MODE
    ) -> None:
        import wandb

        self._video = wandb.Video
        # By default a run that has lost its server waits for it for ever. Early releases cannot be told otherwise.
        limits = {"finish_timeout": SECONDS_TO_FINISH} if "finish_timeout" in wandb.Settings.model_fields else {}
        start = partial(
            wandb.init,
            project=project,
            entity=entity,
            id=run_id,
            name=run_dir.resolve().name,
            resume="allow",
            dir=str(run_dir),
            config=config,
            settings=limits,
        )
        try:
            self._run = start(mode=mode)
        except wandb.Error as error:
            if isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError):
                raise UserError(f"wandb: {error}\nRun `wandb login`, or add logger.mode=offline.") from error
            log.warning(
                f"wandb did not start, so this run logs offline: {error}\n"
                f"Upload it later with: wandb sync {quote(str(run_dir / 'wandb'))}/offline-run-*"
            )
            wandb.teardown()  # which also ends the attempts to connect
            self._run = start(mode="offline")

    def log(self, record: Record, videos: Sequence[Path]) -> None:
        media = {"rollouts": [self._video(str(v), caption=v.stem, format="mp4") for v in videos]} if videos else {}
        self._run.log(record | media, step=int(record["step"]), commit=True)

    def close(self) -> None:
        self._run.finish()
