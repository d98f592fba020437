"""The `config.json` of an exported folder. On LeRobot's command line, each field is `--policy.NAME`."""

from dataclasses import dataclass, field
from typing import Any

from lerobot.configs import PreTrainedConfig

FORMAT_VERSION = 1
NO_TRAINING = "LeRobot only runs this policy. Train it with diffpolicy's train.py, and export it again."


@PreTrainedConfig.register_subclass("diffpolicy")
@dataclass
class DiffpolicyConfig(PreTrainedConfig):
    format_version: int = FORMAT_VERSION
    server: str | None = None
    """The address of a `diffpolicy serve` to use in place of the folder's own policy."""
    join: str = "rtc"
    """How chunks meet on a robot: rtc, blend or plain."""
    strict: bool = False
    """Stop at an alert. A server has its own --strict."""
    rename_joints: dict[str, str] = field(default_factory=dict)
    """The robot's name for each joint that the training data called something else."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format_version > FORMAT_VERSION:
            raise ValueError("This folder was exported by a newer diffpolicy. Upgrade lerobot_policy_diffpolicy.")
        if self.server and self.strict:
            raise ValueError("With --policy.server, start `diffpolicy serve` with --strict instead of --policy.strict.")

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None

    def get_optimizer_preset(self) -> Any:
        raise NotImplementedError(NO_TRAINING)

    def get_scheduler_preset(self) -> None:
        return None

    def validate_features(self) -> None:
        pass
