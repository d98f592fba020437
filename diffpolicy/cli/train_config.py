"""The settings of a new run, or of a resumed one."""

from pathlib import Path
from secrets import token_hex
from typing import Any

from diffpolicy.cli.compose import GROUPS, CommandLine, assign, flatten
from diffpolicy.cli.schema import TrainConfig
from diffpolicy.errors import require, suggest
from diffpolicy.registry import validate
from diffpolicy.training.run_folder import read_config

FREE_ON_RESUME = (
    *("train.steps", "train.stop_at", "train.log_every", "train.precision", "train.compile"),
    *("eval.", "checkpoint.", "logger", "device"),
    *("data.path", "data.cache_dir", "data.workers"),
)


def new_config(line: CommandLine) -> TrainConfig:
    settings, choices = line.compose("config")
    return validate(TrainConfig, settings | {"choices": choices, "run_id": token_hex(4)})


def resumed_config(line: CommandLine, run_dir: Path) -> TrainConfig:
    """The saved settings, with those overrides that leave the policy and what it learns from as they were."""
    settings: dict[str, Any] = read_config(run_dir) | {"run_dir": run_dir}
    changes = line.values() | line.paths
    other_folder = Path(changes.pop("run_dir", None) or run_dir).expanduser()
    require(
        other_folder.resolve() == run_dir.resolve(),
        "A run resumes in its own folder. Copy it first, or drop run_dir.",
    )
    if "logger" in changes:
        choice = changes.pop("logger")
        settings["logger"] = CommandLine([f"logger={choice}"], {}, line.config_dir).compose("config")[0]["logger"]
        settings["choices"]["logger"] = choice
    saved: dict[str, Any] = flatten(settings) | {group: settings["choices"][group] for group in GROUPS}
    for key, value in changes.items():
        require(key in saved, f"{key} is not a setting of this run. {suggest(key, saved)}")
        if value != saved[key]:
            require(
                key.startswith(FREE_ON_RESUME),
                f"{key} is {saved[key]} in this run and cannot become {value} on resume. Start a new run, or "
                f"change only these: {', '.join(k + '*' * k.endswith('.') for k in FREE_ON_RESUME)}.",
            )
            assign(settings, key, value)
    return validate(TrainConfig, settings)


def saved_form(config: TrainConfig) -> dict[str, Any]:
    """What a resume starts from: usable from any working folder, and without `stop_at`."""
    settings = config.model_dump(mode="json", exclude={"run_dir"})
    settings["train"]["stop_at"] = None
    for key in ("path", "cache_dir"):
        settings["data"][key] = settings["data"][key] and str(Path(settings["data"][key]).absolute())
    return settings
