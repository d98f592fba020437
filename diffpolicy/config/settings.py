"""The settings of training and evaluation, each with its type, default and meaning."""

from collections.abc import Mapping
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from diffpolicy.config.design import PolicyDesign, Settings
from diffpolicy.registry import AUTO, LOGGERS, Component, OrAuto
from diffpolicy_client.controller import Join


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value, nested ones and their parents alike, by its dotted key."""
    flat = {}
    for key, value in settings.items():
        flat[f"{prefix}{key}"] = value
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
    return flat


def _dotted(by_key: Any) -> Any:
    """Hydra reads a key such as observation.state as nested sections."""
    if not isinstance(by_key, dict):
        return by_key
    return {key: value for key, value in flatten(by_key).items() if not isinstance(value, dict)}


ByKey = Annotated[dict[str, str], BeforeValidator(_dotted)]
RobotSettings = Annotated[dict[str, Any], BeforeValidator(_dotted)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Location = Annotated[str, AfterValidator(expanduser)]  # a path, or hf://owner/name, which Path would mangle
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=1, le=1 << 20)]
SmallCount = Annotated[int, Field(ge=1, le=4096)]
Episodes = Annotated[int, Field(ge=0, le=1_000_000)]


class DataSettings(Settings):
    path: Location | None = None  # a dataset in any supported format: a folder, a file, or hf://owner/name
    more_paths: list[Location] = []  # further datasets with the same keys
    weights: list[PositiveFloat] | None = None  # each dataset's share of the samples, path first; null: by size
    by_task: bool = True  # draw each instruction equally often unless there are weights, and hold some of each out
    fps: PositiveFloat | None = None  # the recording's frame rate, where its files do not say; bags are resampled to it
    stride: PositiveInt = 1  # use every Nth frame; the robot then runs at 1/N of the recorded rate
    train_mask: str | None = None  # a named set of episodes that the dataset defines, such as robomimic's train
    val_mask: str | None = None  # a named set of episodes to hold out; null: draw val_fraction
    demos: Annotated[int, Field(ge=1, le=50_000)] | None = None  # without a path: scripted demonstrations to record
    obs_keys: list[str] | None = None  # the keys to observe; null: detected
    action_keys: list[str] | None = None  # the keys of the action, concatenated in order; null: detected
    action_from: list[str] | None = None  # without recorded actions: the keys whose next values are the action
    joints: list[str] | None = None  # of ROS bags: the joints to use, in order; null: as the messages agree, or sorted
    aliases: ByKey = {}  # further names for keys or their columns, such as agent_pos: state[:2]
    kinds: ByKey = {}  # overrides the guess of a key's kind: vector, image, depth, point_cloud or text
    episodes: list[int] | int | None = None  # null: all. Or a list of episode numbers, or N for the first N
    exclude: list[int] = []  # episodes to leave out, by number
    screen: bool = True  # leave out failed and spoilt episodes, and stop at mixed units, column orders or rates
    val_fraction: OrAuto[Fraction] = AUTO  # the share of episodes held out; at least one, unless this is 0
    val_episodes: list[int] | None = None  # the episodes to hold out, by number; null: by val_mask or val_fraction
    trim_idle: bool = True  # shorten waits in which nothing observed changes, and keep waits for a cue
    hide_object_state: bool = True  # beside cameras, detection skips a simulator's object poses, such as obs/object
    max_train_episodes: PositiveInt | None = None  # train on a fixed random draw of this many
    pad_after: Annotated[int, Field(ge=0, le=4096)] | None = None  # how far a window may run past its episode
    cache_dir: UserPath | None = Path("data/cache")  # for frames too large for memory; null: read them each time
    workers: Annotated[int, Field(ge=0, le=256)] = 0  # threads that prefetch batches


class TrainSettings(Settings):
    steps: OrAuto[PositiveInt] = AUTO  # optimiser steps in all
    minutes: Annotated[float, Field(gt=0, le=100_000)] | None = None  # in place of steps: as many as take this long
    batch_size: OrAuto[Count] = AUTO  # global batch size; auto: 256, or 32 with cameras or clouds
    accumulation: PositiveInt = 1  # micro-batches per process and step, to save memory
    noise_draws: OrAuto[SmallCount] = AUTO  # noise levels per encoded sample; auto: 1, or 4 with cameras or clouds
    mixup: OrAuto[bool] = AUTO  # learn from blends of like moments of two episodes
    frozen_share: OrAuto[Fraction] = AUTO  # the share of the steps, at the end, in which camera encoders are frozen
    ignore_distractors: OrAuto[bool] = AUTO  # teach tasks that share a scene to ignore each other's objects
    mask_padding: bool = True  # leave actions padded past an episode's ends out of the loss
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # auto: the fastest that the hardware has
    compile: Literal["auto"] | bool = "auto"  # auto: CUDA graphs for a small policy; true also fuses, for long runs
    log_every: PositiveInt = 50  # steps between logged metrics
    stop_at: PositiveInt | None = None  # stop after this step with a checkpoint; a resume forgets it


class OptimizerSettings(Settings):
    name: Literal["adamw", "muon"] = "muon"  # muon: Muon on hidden layers and AdamW on the rest
    lr: OrAuto[PositiveFloat] = AUTO  # AdamW's learning rate; auto: 0.004, or less in fine-tuning
    muon_lr: OrAuto[PositiveFloat] = AUTO  # Muon's learning rate
    pretrained_lr: PositiveFloat = 1e-5  # AdamW's learning rate for a pretrained backbone that is not frozen
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)  # AdamW's betas
    weight_decay: NonNegativeFloat = 0.01  # decoupled, in both optimisers
    warmup_steps: NonNegativeInt = 100  # linear warm-up, followed by cosine decay to zero at train.steps
    max_grad_norm: PositiveFloat | None = 1.0  # gradient clipping; null: none


class EmaSettings(Settings):
    power: PositiveFloat = 0.75  # the saved policy is a moving average with decay 1 - step ** -power
    max_decay: Fraction = 0.9999  # the upper limit of that decay


class CheckpointSettings(Settings):
    every: NonNegativeInt = 1000  # steps between checkpoints; evaluated steps and the last one are saved too
    keep_last: PositiveInt = 2  # newest checkpoints to keep
    keep_best: NonNegativeInt = 1  # best checkpoints to keep, by rollout score or else offline action error


class RolloutSettings(Settings):
    episodes: Episodes = 50  # rollouts, one per seed; 0 turns them off
    seed: Seed = 200_000  # the first development seed
    n_envs: SmallCount = 64  # episodes that share a batch
    processes: Annotated[int, Field(ge=1, le=256)] | None = None  # simulator processes; null: one per thread
    videos: NonNegativeInt = 2  # videos to write: the worst episode, and then the first ones
    overlay: bool = False  # draw the plans and the policy's attention on videos, of recordings too


class ValidationSettings(RolloutSettings):
    every: OrAuto[NonNegativeInt] = AUTO  # steps between validations; 0: only after the last


class TrainConfig(PolicyDesign):
    run_dir: UserPath | None = None  # null: a new folder under outputs/
    init_from: Location | None = None  # a policy to fine-tune; without data.path, on its own data
    seed: Seed = 0  # seeds the weights, the order of the data and the noise
    device: str = "auto"  # the best one present; or cpu, cuda, cuda:1, mps
    robot: RobotSettings = {}  # overrides what was detected of an action column, as in robot.6.kind=gripper
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    ema: EmaSettings = EmaSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: ValidationSettings = ValidationSettings()
    logger: Annotated[Component, AfterValidator(lambda logger: LOGGERS.check(logger))]
    choices: dict[str, str]  # the option taken in each Hydra group
    run_id: str


class FinalRolloutSettings(RolloutSettings):
    episodes: Episodes = 500  # rollouts, one per seed
    seed: Seed = 100_000  # the first test seed. Tune on development seeds, from 200000
    n_envs: SmallCount = 128  # episodes that share a batch
    videos: NonNegativeInt = 3  # videos to write: the worst episode, and then the first ones
    latency: NonNegativeInt = 0  # steps that pass while a chunk is computed
    record: UserPath | None = None  # keep the rollouts in this folder, as a dataset
    collect: bool = False  # record trials for `improve`: of the run's candidate, if it has one, and on new seeds
    join: Join | None = None  # how chunks meet; null: rtc if there is latency, else plain


class OfflineDataSettings(Settings):
    path: Location | None = None  # score against the actions recorded here, instead of rolling out
    action_keys: list[str] | None = None  # null: as in the run, or detected
    episodes: list[int] | int | None = None  # null: all of it. Or a list of episode numbers, or N for the first N
    stride: PositiveInt | None = None  # null: as in the run, or 1
    aliases: ByKey | None = None  # null: as in the run. Or the policy's key: this dataset's, as {state: obs/qpos}


class EvalConfig(Settings):
    checkpoint: UserPath | None = None  # a run folder (its newest checkpoint), a checkpoint or a policy folder
    compare: UserPath | None = None  # a second policy, to score on the same seeds or held-out episodes
    output_dir: UserPath | None = None  # null: a new folder under the run's eval/
    device: str = "auto"  # the best one present; or cpu, cuda, cuda:1, mps
    eval: FinalRolloutSettings = FinalRolloutSettings()
    data: OfflineDataSettings = OfflineDataSettings()
    policy: dict[str, Any] = {"n_action_steps": None, "bounded": None}  # null: as saved
    continuity: dict[str, Any] = {"steps": None, "smoothing": None}  # null: as saved
    robot: RobotSettings = {}  # overrides what the policy knows of an action column, as in robot.0.max_step=2
    process: dict[str, Any] = {"inference_steps": None, "noise_scale": None, "sampler": None}  # null: as saved
    env: dict[str, Any] = {"name": None, "max_steps": None}  # null: as saved. Any of the simulator's settings


class ImproveSettings(Settings):
    episodes: Episodes = 0  # simulator episodes to collect, in rounds of about a hundred
    steps: PositiveInt = 1000  # training steps in each round, and of fine-tuning on corrections
    demonstrations: Location | None = None  # the dataset to mix with the trials; null: that of the policy's run
    stop_at: PositiveInt | None = None  # stop after this round with a checkpoint; a resume forgets it


class ComparisonSettings(Settings):
    episodes: Annotated[int, Field(ge=1, le=100_000)] = 200  # episodes to compare with the source on
    seed: Annotated[int, Field(ge=0, le=900_000)] = 200_000  # the first development seed
    n_envs: SmallCount = 64  # episodes that share a batch
    processes: Annotated[int, Field(ge=1, le=256)] | None = None  # simulator processes; null: one per thread


class RecordingSettings(OfflineDataSettings):
    path: Location | None = None  # rollouts that a robot recorded, with outcomes or corrections
    action_keys: list[str] | None = None  # null: detected
    successes: list[int] | None = None  # the episodes that succeeded, by number; null: as the data says
    stride: PositiveInt | None = None  # null: 1
    aliases: ByKey | None = None  # null: the policy's. Or the policy's key: this dataset's, as {state: obs/qpos}


class ImproveConfig(Settings):
    checkpoint: Location | None = None  # the policy to improve: a run folder, a checkpoint or a policy folder
    run_dir: UserPath | None = None  # null: a new folder under outputs/
    resume: UserPath | None = None  # an improvement to continue
    seed: Seed = 0  # seeds the episodes and the training
    device: str = "auto"  # the best one present; or cpu, cuda, cuda:1, mps
    improve: ImproveSettings = ImproveSettings()
    data: RecordingSettings = RecordingSettings()
    eval: ComparisonSettings = ComparisonSettings()
    env: dict[str, Any] = {"name": None, "max_steps": None}  # null: as saved with the policy
