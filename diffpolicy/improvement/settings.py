"""The settings of a new improvement, or of a resumed one."""

from pathlib import Path
from typing import Any

from diffpolicy.config.compose import Overrides, defaults
from diffpolicy.config.settings import ImproveConfig
from diffpolicy.config.stored import IMPROVEMENT, read_config
from diffpolicy.registry import validate
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import absolute

FREE_ON_RESUME = ("resume", "device", "eval.processes", "improve.stop_at")


def improve_config(overrides: Overrides) -> ImproveConfig:
    given = overrides.given()
    if resume := given.get("resume"):
        saved = read_config(run_dir := Path(resume).expanduser()).get(IMPROVEMENT, {})
        require(saved, f"{run_dir} is a training run. Resume it with train, or improve it with checkpoint={run_dir}.")
        fixed = [key for key in given if key not in FREE_ON_RESUME]
        require(not fixed, f"A resume keeps its settings, but for {', '.join(FREE_ON_RESUME[1:])}. Drop {fixed}.")
        return validate(ImproveConfig, overrides.apply(defaults(ImproveConfig) | saved | {"run_dir": str(run_dir)}))
    config = validate(ImproveConfig, overrides.apply(defaults(ImproveConfig)))
    require(config.checkpoint, "Say which policy to improve: checkpoint=RUN_DIR")
    require(
        bool(config.improve.episodes) != bool(config.data.path),
        "Give either improve.episodes=N, to practise in a simulator, or data.path=DIR, for recorded rollouts.",
    )
    path = absolute(config.data.path)
    return config.model_copy(update={"data": config.data.model_copy(update={"path": path})})


def saved_form(config: ImproveConfig, source: Path) -> dict[str, Any]:
    """Usable from any working folder, and without `stop_at`."""
    settings = config.model_dump(mode="json", exclude={"run_dir", "resume"})
    settings["improve"] |= {"stop_at": None, "demonstrations": absolute(config.improve.demonstrations)}
    return settings | {"checkpoint": absolute(str(source))}
