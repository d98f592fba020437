"""The type and range of every setting. Values and their explanations are in `conf/`."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from diffpolicy.config.compose import flatten
from diffpolicy.policy.spec import PolicyDesign, Settings
from diffpolicy.registry import LOGGERS, Component
from diffpolicy.utils.errors import require
from diffpolicy_client.schedule import Join

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Location = Annotated[str, AfterValidator(expanduser)]
"""A path, or an address such as hf://owner/name, which `Path` would mangle."""
Fraction = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=1 << 20)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]

# What stands for `auto` until the data has been seen.
AUTO = {"image.resize": None, "train.batch_size": 256, "train.noise_draws": 1, "denoiser.down_dims": [32, 64]}


def _dotted(aliases: Any) -> Any:
    """Hydra reads a name such as observation.state as nested sections."""
    if not isinstance(aliases, dict):
        return aliases
    return {name: target for name, target in flatten(aliases).items() if not isinstance(target, dict)}


class DataSettings(Settings):
    path: Location | None
    more_paths: list[Location] = Field(default_factory=list)
    weights: list[PositiveFloat] | None = None
    stride: PositiveInt = 1
    train_mask: str | None = None
    val_mask: str | None = None
    demos: Annotated[int, Field(ge=1, le=50_000)] | None
    obs_keys: list[str] | None
    action_keys: list[str] | None
    aliases: Annotated[dict[str, str], BeforeValidator(_dotted)]
    episodes: list[int] | int | None
    val_fraction: Fraction
    max_train_episodes: PositiveInt | None
    pad_after: Annotated[int, Field(ge=0, le=4096)] | None
    cache_dir: UserPath | None
    workers: Annotated[int, Field(ge=0, le=256)]


class TrainSettings(Settings):
    steps: PositiveInt
    batch_size: Count
    accumulation: PositiveInt = 1
    noise_draws: Annotated[int, Field(ge=1, le=1024)]
    mask_padding: bool
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    compile: bool
    log_every: PositiveInt
    stop_at: PositiveInt | None


class OptimizerSettings(Settings):
    name: Literal["adamw", "muon"]
    lr: PositiveFloat
    muon_lr: PositiveFloat
    pretrained_lr: PositiveFloat = 1e-5
    betas: tuple[Fraction, Fraction]
    weight_decay: NonNegativeFloat
    warmup_steps: NonNegativeInt
    max_grad_norm: PositiveFloat | None


class EmaSettings(Settings):
    power: PositiveFloat
    max_decay: Fraction


class CheckpointSettings(Settings):
    every: NonNegativeInt
    keep_last: PositiveInt
    keep_best: NonNegativeInt


class RolloutSettings(Settings):
    episodes: Annotated[int, Field(ge=0, le=1_000_000)]
    seed: Seed
    n_envs: Annotated[int, Field(ge=1, le=4096)]
    processes: Annotated[int, Field(ge=1, le=256)] | None
    videos: NonNegativeInt
    overlay: bool = False


class PeriodicRolloutSettings(RolloutSettings):
    every: NonNegativeInt


class LateRolloutSettings(RolloutSettings):
    latency: NonNegativeInt = 0
    join: Join | None = None


class RecordingSettings(Settings):
    path: Location | None = None
    action_keys: list[str] | None = None
    episodes: list[int] | int | None = None
    stride: PositiveInt | None = None
    aliases: Annotated[dict[str, str] | None, BeforeValidator(_dotted)] = None


class TrainConfig(PolicyDesign):
    run_dir: UserPath | None
    init_from: Location | None = None
    seed: Seed
    device: str
    data: DataSettings
    train: TrainSettings
    optimizer: OptimizerSettings
    ema: EmaSettings
    checkpoint: CheckpointSettings
    eval: PeriodicRolloutSettings
    logger: Component
    choices: dict[str, str]
    """The option taken in each Hydra group."""
    run_id: str
    auto: list[str] = Field(default_factory=list, exclude=True)
    """The settings that are still to be chosen from the data and the device."""

    @model_validator(mode="before")
    @classmethod
    def _note_auto(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings = settings | {"auto": []}
        for key, stand_in in AUTO.items():
            section, name = key.split(".")
            if isinstance(settings.get(section), dict) and settings[section].get(name) == "auto":
                settings[section] = settings[section] | {name: stand_in}
                settings["auto"].append(key)
        return settings

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        self.logger = LOGGERS.check(self.logger)
        require(self.data.path or self.data.demos, "This task has no built-in demonstrations. Add data.path=PATH.")
        return self


class EvalConfig(Settings):
    checkpoint: UserPath | None
    compare: UserPath | None
    output_dir: UserPath | None
    device: str
    env: dict[str, Any]
    policy: dict[str, Any]
    process: dict[str, Any]
    eval: LateRolloutSettings
    data: RecordingSettings = RecordingSettings()
