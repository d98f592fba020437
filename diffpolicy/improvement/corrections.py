"""Fine-tunes a policy on what people did when they took over, together with its original demonstrations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from diffpolicy.config.settings import ImproveConfig, TrainConfig
from diffpolicy.data.corrections import WithCorrections
from diffpolicy.data.windows import Windows
from diffpolicy.envs.demos import dataset_for
from diffpolicy.envs.replay import open_with_simulator
from diffpolicy.improvement.distillation import lowered_rates
from diffpolicy.improvement.recordings import Recordings, data_settings
from diffpolicy.inspection.screening import check_sensors
from diffpolicy.policy import Policy
from diffpolicy.policy.columns import describe_columns
from diffpolicy.policy.datasets import check_readable, windows_for, without_waits
from diffpolicy.policy.fine_tuning import start_from
from diffpolicy.policy.other_data import column_order
from diffpolicy.registry import validate
from diffpolicy.training.build import STATISTICS_BATCH
from diffpolicy.training.distributed import Distributed
from diffpolicy.training.run_config import INHERITED
from diffpolicy.training.trainer import Trainer
from diffpolicy.utils.console import log, progress
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.random import new_generator
from diffpolicy.utils.text import listed

RATE_SHARE = 0.3  # of the source's learning rates
REPEATS = 2, 20  # of each correction, for the corrections to be half of what is drawn

Corrections = tuple[Windows, Tensor]
"""Of the episodes with takeovers, and which of their frames to imitate."""


def open_demonstrations(config: ImproveConfig, policy: Policy, run_settings: dict[str, Any]) -> Windows:
    """`run_settings` are those that trained the policy, if they are known."""
    given = dict(run_settings.get("data", {}))
    if path := config.improve.demonstrations:
        given |= {"path": path, "more_paths": [], "weights": None}
    require(
        given.get("path") or given.get("demos"),
        "Corrections are learnt together with the original demonstrations, and this policy's are not known. "
        "Add improve.demonstrations=PATH.",
    )
    data, spec = data_settings(policy, given), policy.spec
    first = dataset_for(data, spec.env)
    try:
        dataset, _ = open_with_simulator(
            data, spec.env, first, spec.label_keys, order=column_order(spec), resumes=True, check_sensors=check_sensors
        )
    except UserError as error:
        fix = "This policy learns from its demonstrations again. If they have moved, add improve.demonstrations=PATH."
        raise UserError(f"{error}\n{fix}") from error
    check_readable(spec, dataset)
    windows = windows_for(policy, dataset, dataset.training, dataset.cache_dir, data.pad_after, dataset.episode_weights)
    return without_waits(windows, dataset) if data.trim_idle else windows


def imitated_frames(source: Policy, recordings: Sequence[Recordings]) -> list[Corrections]:
    corrections = [each.corrections(source) for each in recordings]
    require(
        not corrections or any(taken_over.any() for _, taken_over in corrections),
        "No takeover is left to learn from: the commands never kept within the policy's limits of speed and of "
        "distance from the robot. Move the leader arm to the robot's pose before taking over.",
    )
    return corrections


def fine_tune(
    config: ImproveConfig,
    source: Policy,
    run_settings: dict[str, Any],
    windows: Windows,
    corrections: Sequence[Corrections],
    newest: Recordings,
) -> Policy:
    """The result has no critic, since the source's judged by features that now change."""
    frames = sum(int(taken_over.sum()) for _, taken_over in corrections)
    repeats = min(max(round(len(windows) / frames), REPEATS[0]), REPEATS[1])
    log.info(f"Learns    {frames:,} frames of corrections, each {repeats} times as often as a demonstrated one")
    for rollouts, taken_over in corrections:
        windows = WithCorrections(windows, rollouts, taken_over, repeats)
    _warn_of_range(source, torch.cat([rollouts.actions[taken_over] for rollouts, taken_over in corrections]))

    policy = Policy(source.spec.without_sampler())  # with the source's limits, which no takeover may loosen
    seen = describe_columns(policy.spec, replace(newest.dataset, training=newest.corrected))["columns"]
    # Where it has been corrected, it should raise no alert. The steps may include resets.
    known = source.spec.columns
    policy.set_dataset_stats(columns={k: seen[k].model_copy(update={"max_step": v.max_step}) for k, v in known.items()})
    parts = torch.arange(len(windows)).split(STATISTICS_BATCH)
    policy.preprocessor.fit((windows.batch(part, without=policy.spec.cameras) for part in parts), new_generator(0))
    start_from(policy, source)
    settings = _train_config(config, policy, run_settings)
    trainer = Trainer(settings, policy.to(source.device).train(), windows.load(), Distributed())
    with progress("Fine-tuning", settings.train.steps) as advance:
        for step in range(settings.train.steps):
            advance(note=f"loss {trainer.train_step(trainer.load_batch(step)):.4f}")
    trainer.state_dicts()  # refuses weights that have diverged
    return trainer.ema.policy


def _warn_of_range(policy: Policy, actions_NA: Tensor) -> None:
    is_outside = ((actions_NA < policy.limits.low.cpu()) | (actions_NA > policy.limits.high.cpu())).any(0)
    if names := [
        each.name for each, flag in zip(policy.spec.controlled_robot.columns, is_outside, strict=True) if flag
    ]:
        log.warning(
            f"The corrections leave the policy's range in {listed(names)}, and the improved policy will not. To widen "
            "it, record demonstrations there, and train on them with init_from."
        )


def _train_config(config: ImproveConfig, policy: Policy, run_settings: dict[str, Any]) -> TrainConfig:
    train = {"batch_size": 64, "noise_draws": 1} | run_settings.get("train", {})
    # Mixup would blend a correction with what it corrects, and a correction may be about what was a distractor.
    train |= {"mixup": False, "ignore_distractors": False, "frozen_share": 0}
    settings = {
        "train": train | {"steps": config.improve.steps, "mask_padding": True},
        "optimizer": lowered_rates(run_settings, RATE_SHARE),
        "eval": {"every": 0},
        "seed": config.seed,
        "logger": {"name": "local"},
        "choices": {},
        "run_id": "",
    }
    return validate(TrainConfig, policy.spec.model_dump(mode="json", include=INHERITED) | settings)
