"""The settings that describe a policy. They are saved with it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from diffpolicy.registry import AUTO, DENOISERS, ENCODERS, OBJECTIVES, PROCESSES, STRICT, TRANSFORMS, Component, OrAuto
from diffpolicy.utils.errors import require

# Limits far above real use, so that a typing slip is refused before it takes all the memory.
Steps = Annotated[int, Field(ge=1, le=16384)]
Side = Annotated[int, Field(ge=1, le=8192)]
Width = Annotated[int, Field(ge=1, le=131072)]
Widths = Annotated[list[Width], Field(max_length=256)]
Shape = tuple[Width, ...]

MAX_INTERPOLATED_STEPS = 4096
AUTO_TRANSFORMS = dict.fromkeys(("state_noise", "object", "targets", "angles", "rotations"), AUTO)
REGISTRIES = {"denoiser": DENOISERS, "encoder": ENCODERS, "process": PROCESSES}


def has_own_transforms(transforms: Mapping[str, object]) -> bool:
    """Whether any is the user's. A rule that gives several numbers them: `rotations`, `rotations_2`."""
    return any(each and re.sub(r"_\d+$", "", label) not in AUTO_TRANSFORMS for label, each in transforms.items())


class Settings(BaseModel):
    """The comment beside a field is its entry in docs/settings.md."""

    model_config = STRICT | ConfigDict(frozen=True)


class PolicySettings(Settings):
    horizon: OrAuto[Steps] = AUTO  # waypoints predicted, from the oldest observation on
    n_obs_steps: OrAuto[Steps] = AUTO  # steps of observations that a chunk is planned from
    n_action_steps: OrAuto[Steps] = AUTO  # steps executed, from the newest observation on
    waypoint_stride: OrAuto[Steps] = AUTO  # steps between waypoints, and between the observations that the network sees
    far_weight: OrAuto[Annotated[float, Field(gt=0, le=1)]] = AUTO  # the last waypoint's weight in the loss
    normalize: Literal["min_max", "mean_std", "quantile"] = "mean_std"  # quantile: the 1st to the 99th percentile
    normalize_per_step: bool = True  # separate statistics for each step of the horizon
    obs_mlp: Widths = [128, 128, 96]  # widths of the MLP between the observations and the denoiser; [] for none
    encoded_steps: PositiveInt | None = None  # how many of the newest observations the network sees; null: all
    bounded: bool = True  # keep each action column near its demonstrated range and speed
    action_delay: NonNegativeInt = 0  # some imported policies execute from this many steps after the observation

    @model_validator(mode="after")
    def _actions_fit_horizon(self) -> Self:
        if AUTO in (self.n_obs_steps, self.waypoint_stride):
            return self
        require(
            (self.n_obs_steps - 1) % self.waypoint_stride == 0,
            f"With policy.waypoint_stride={self.waypoint_stride}, policy.n_obs_steps must be 1 more than a multiple "
            f"of that, such as {1 + self.waypoint_stride}.",
        )
        if AUTO in (self.horizon, self.n_action_steps):
            return self
        most = self.max_action_steps
        require(most > 0, f"policy.n_obs_steps={self.n_obs_steps} is more than policy.horizon={self.horizon}.")
        require(
            self.n_action_steps <= most,
            f"policy.n_action_steps={self.n_action_steps} does not fit: with policy.horizon={self.horizon} and "
            f"policy.n_obs_steps={self.n_obs_steps}, {most} is the most. Lower it, or raise the horizon.",
        )
        return self

    @property
    def history_steps(self) -> int:
        """How many of the `n_obs_steps` observations are read: every `waypoint_stride`th."""
        return (self.n_obs_steps - 1) // self.waypoint_stride + 1

    @property
    def first_action(self) -> int:
        """The place in the horizon of the first waypoint that is executed."""
        return self.history_steps - 1 + self.action_delay

    @property
    def max_action_steps(self) -> int:
        """How many steps a plan reaches."""
        return (self.horizon - self.first_action - 1) * self.waypoint_stride + 1


class ImageSettings(Settings):
    resize: OrAuto[tuple[Side, Side] | None] = AUTO  # [H, W], applied first; auto: what the device can afford
    letterbox: bool = False  # resize by keeping the aspect ratio and padding
    crop: tuple[PositiveInt, PositiveInt] | None = None  # [H, W]: random in training, central otherwise
    shift: OrAuto[Annotated[int, Field(ge=0, le=1024)]] = AUTO  # training shifts each image by up to this many pixels
    history: PositiveInt | None = None  # how many of the newest frames the encoder sees; null: as for vectors
    shared_encoder: bool = False  # one encoder for all cameras
    colour_jitter: Annotated[float, Field(ge=0, le=1)] = 0.2  # jitter of brightness, contrast and saturation
    backgrounds: Annotated[float, Field(ge=0, le=1)] = 0.5  # the share of samples given clutter or another background


class CloudSettings(Settings):
    points: Width = 256  # how many of each point cloud's points the encoder sees
    extra_columns: bool = False  # also use what follows x, y and z, such as colour
    channels: Annotated[Widths, Field(min_length=1)] = [32, 64, 128]  # widths of the per-point MLP
    features: Width = 64  # size of a cloud's feature vector


class TextSettings(Settings):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"  # a frozen sentence encoder: a Hub name or a folder


class ContinuitySettings(Settings):
    steps: OrAuto[Annotated[int, Field(ge=0, le=16384)]] = AUTO  # steps to fade out a gap between chunks; 0: no joining
    smoothing: OrAuto[Annotated[float, Field(ge=0, le=100)]] = AUTO  # smoothing of position targets, in steps


class PolicyDesign(Settings):
    """What the user chooses. Each `Component` is checked against its constructor, which has its defaults."""

    policy: PolicySettings = PolicySettings()
    image: ImageSettings = ImageSettings()
    denoiser: Component
    encoder: Component
    process: Component
    transforms: dict[str, OrAuto[Component | None]] = AUTO_TRANSFORMS  # by label, in order; null drops one
    env: Component | None = None  # the simulator for rollouts, if the task has one
    cloud: CloudSettings = CloudSettings()
    text: TextSettings = TextSettings()
    continuity: ContinuitySettings = ContinuitySettings()
    objectives: dict[str, OrAuto[Component | None]] = {"colours": AUTO}  # further losses, written as transforms are
    auxiliary: dict[str, Any] = Field({}, validate_default=True)  # settings of the auxiliary objective
    locator: dict[str, Any] | None = None  # settings of the locator objective; null leaves it out

    @field_validator("denoiser", "encoder", "process")
    @classmethod
    def _check_component(cls, component: Component, info: ValidationInfo) -> Component:
        if info.field_name != "process" and component.get("name") == AUTO:
            return component
        return REGISTRIES[str(info.field_name)].check(component, may_be_auto=True)

    @field_validator("transforms", "objectives", mode="before")
    @classmethod
    def _null_drops_all(cls, components: object) -> object:
        return {} if components is None else components

    @field_validator("transforms", "objectives")
    @classmethod
    def _check_components(cls, components: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        registry = TRANSFORMS if info.field_name == "transforms" else OBJECTIVES
        return {label: each if each == AUTO else each and registry.check(each) for label, each in components.items()}

    @field_validator("auxiliary", "locator")
    @classmethod
    def _check_objective(cls, settings: dict[str, Any] | None, info: ValidationInfo) -> dict[str, Any] | None:
        if settings is None:
            return None
        checked = OBJECTIVES.check(settings | {"name": info.field_name}, prefix=str(info.field_name))
        return {key: value for key, value in checked.items() if key != "name"}

    @model_validator(mode="after")
    def _history_fits(self) -> Self:
        policy = self.policy
        if AUTO not in (policy.n_obs_steps, policy.waypoint_stride, policy.horizon, self.continuity.smoothing):
            require(
                (self.image.history or 1) <= policy.history_steps,
                f"image.history={self.image.history} is more than policy.n_obs_steps={policy.n_obs_steps} gives.",
            )
            require(
                policy.horizon * policy.waypoint_stride <= MAX_INTERPOLATED_STEPS
                or (policy.waypoint_stride, self.continuity.smoothing) == (1, 0),
                f"A plan of over {MAX_INTERPOLATED_STEPS} steps is too long to interpolate. Lower policy.horizon.",
            )
        return self

    def new_objectives(self) -> dict[str, Any]:
        """Each `Objective` in use, by the name that its weights are stored under. They have no layers yet."""
        chosen = {
            "auxiliary": self.auxiliary["keys"] and {"name": "auxiliary", **self.auxiliary},
            "locator": self.locator and {"name": "locator", **self.locator},
            **{f"objective_{number}": each for number, each in enumerate(filter(None, self.objectives.values()))},
        }
        return {name: OBJECTIVES.build(each) for name, each in chosen.items() if each and each != AUTO}

    @property
    def label_keys(self) -> list[str]:
        """What training reads and prediction does not."""
        return list(dict.fromkeys(key for objective in self.new_objectives().values() for key in objective.labels))
