"""Builds a trainer from its settings, saying what it found. Whatever can be refused is refused here."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.action_checks import check_actions
from diffpolicy.data.arrays import Episodes
from diffpolicy.data.dataset import Dataset, Pretrained
from diffpolicy.data.fingerprints import read_split
from diffpolicy.data.noise import say_noise, without_noise
from diffpolicy.data.windows import Windows
from diffpolicy.envs.demos import dataset_for
from diffpolicy.envs.replay import open_with_simulator
from diffpolicy.evaluation.report import check_env
from diffpolicy.inspection.screening import check_sensors
from diffpolicy.policy import Policy
from diffpolicy.policy.calibration import calibrate
from diffpolicy.policy.datasets import spec_for, windows_for, without_waits
from diffpolicy.policy.fine_tuning import match_specs, start_from
from diffpolicy.policy.io.storage import find_policy, load_policy, read_spec
from diffpolicy.policy.other_data import column_order, warn_of_other_data
from diffpolicy.policy.size_limit import SizeLimit
from diffpolicy.policy.spec import FROM_TRAINING_DATA, PolicySpec
from diffpolicy.recipe import resolve, with_steps
from diffpolicy.recipe.fine_tuning import adapted
from diffpolicy.recipe.pairing import with_wraps
from diffpolicy.registry import AUTO
from diffpolicy.training.batches import Purpose, generator_for
from diffpolicy.training.budget import steps_within_budget
from diffpolicy.training.distributed import Distributed
from diffpolicy.training.run_config import check_components, check_same_policy, has_data_of_source
from diffpolicy.training.summary import describe_inputs, describe_policy
from diffpolicy.training.trainer import Trainer
from diffpolicy.training.validation import Validator
from diffpolicy.utils.console import log
from diffpolicy.utils.device import choose_device

STATISTICS_BATCH = 4096


def build_trainer(
    given: TrainConfig, distributed: Distributed, arrays: Episodes | None = None, checkpoint: Path | None = None
) -> tuple[Trainer, Validator]:
    """The trainer's `config` is `given` with its keys detected and every `auto` chosen."""
    device = choose_device(given.device)
    check_components(given)
    pretrained = load_policy(given.init_from, "cpu") if given.init_from and not checkpoint else None
    earlier = read_spec(checkpoint / "policy") if checkpoint else pretrained.spec if pretrained else None
    first = dataset_for(given.data, given.env) if arrays is None else arrays
    order = column_order(earlier) if earlier else None
    # With a simulator to judge by, every demonstration is better spent on training.
    data = given.data.model_copy(update={"val_fraction": 0} if given.env and given.data.val_fraction == AUTO else {})
    has_old_data = bool(pretrained) and has_data_of_source(given)
    dataset, env = open_with_simulator(
        data,
        given.env,
        first,
        given.label_keys,
        must_fit=True,
        order=order,
        resumes=bool(checkpoint),
        pretrained=pretrained and _brought_by(pretrained, given, has_old_data),
        check_sensors=check_sensors,
    )
    given, dataset = given.model_copy(update={"env": env}), replace(dataset, robot_settings=given.robot)
    if dataset.source.simulator and not env and not checkpoint:
        log.info(
            f"Tip       task={dataset.source.simulator} also rolls the policy out, in the simulator that recorded this"
        )
    for finding in check_actions(dataset.profile):
        log.warning(finding)
    given = adapted(given, pretrained.spec, dataset, device, has_old_data) if pretrained else given
    config = resolve(given, dataset, device)
    config = config if earlier else with_wraps(config, dataset)
    distributed.check_batch(config.train.batch_size, config.train.mixup)

    spec = spec_for(config, dataset, earlier)
    if checkpoint and earlier:
        check_same_policy(spec, earlier)
    if pretrained:
        _check_fine_tune(spec, pretrained.spec, dataset, stops=data.screen)
    policy = _new_policy(spec, config.seed)
    describe_inputs(policy, dataset, device)
    if config.env and config.eval.episodes:
        check_env(spec, config.env)

    data = config.data
    windows_of = partial(windows_for, policy, dataset, cache_dir=dataset.cache_dir, pad_after=data.pad_after)
    windows = windows_of(dataset.training, episode_weights=dataset.episode_weights)
    held_out = windows_of(dataset.validation) if dataset.validation else None
    if data.trim_idle:
        windows = _without_waits(windows, dataset)
    if checkpoint and earlier:
        policy.set_dataset_stats(**{name: getattr(earlier, name) for name in FROM_TRAINING_DATA})
    else:
        _initialise(policy, config, dataset, windows, pretrained)
        policy.set_dataset_stats(**calibrate(policy.spec, windows.load()))
    policy, windows = policy.to(device), windows.load()
    if given.train.minutes and given.train.steps == AUTO:
        steps = steps_within_budget(config, policy, windows, distributed)
        config = with_steps(config, given, steps)
    trainer = Trainer(config, policy, windows, distributed, checkpoint)
    describe_policy(policy, trainer.dtype)
    return trainer, Validator(config, dataset, held_out and held_out.load(), distributed)


def _brought_by(source: Policy, config: TrainConfig, has_old_data: bool) -> Pretrained:
    kinds = {key: each["name"] for key, each in source.spec.observations.items()}
    split = None if config.data.val_fraction == 0 else read_split(find_policy(str(config.init_from)))
    return Pretrained(kinds, split, has_old_data)


def _check_fine_tune(spec: PolicySpec, source: PolicySpec, dataset: Dataset, stops: bool) -> None:
    match = match_specs(spec, source)
    for key, earlier in match.keys.items():
        spec.modalities[key].check_fine_tune(source.modalities[earlier])
    if match.is_same_robot:
        columns = {key: source.columns[earlier] for key, earlier in match.keys.items() if earlier in source.columns}
        warn_of_other_data(source.model_copy(update={"columns": columns}), dataset, stops)


def _new_policy(spec: PolicySpec, seed: int) -> Policy:
    torch.default_generator.manual_seed(generator_for(seed, Purpose.WEIGHTS).initial_seed())
    with SizeLimit.for_training():
        policy = Policy(spec)
    with torch.no_grad():  # for what only shows when frames flow through an encoder
        blank = {
            key: torch.zeros(1, spec.obs_steps[key], *shape, dtype=torch.uint8) for key, shape in spec.cameras.items()
        }
        policy.eval().encoder.encode(policy.preprocessor.normalize(policy.preprocessor.prepare(blank)))
    return policy.train()


def _without_waits(windows: Windows, dataset: Dataset) -> Windows:
    active = without_waits(windows, dataset)
    if trimmed := 1 - len(active) / len(windows):
        log.info(f"Trims     {trimmed:.0%} of the frames: waits in which nothing that the policy observes changes")
    return active


def _initialise(
    policy: Policy, config: TrainConfig, dataset: Dataset, windows: Windows, pretrained: Policy | None
) -> None:
    preprocessor = policy.preprocessor
    parts = torch.arange(len(windows)).split(STATISTICS_BATCH)
    batches = (without_noise(windows.batch(indices, without=policy.spec.cameras), dataset.noise) for indices in parts)
    preprocessor.fit(batches, generator_for(config.seed, Purpose.STATISTICS))
    policy.process.check_limit(float(preprocessor.action_normalizer.limit))
    if not (pretrained and pretrained.encoder.camera_encoders):
        for encoder in policy.encoder.camera_encoders:
            encoder.load_pretrained()
    if pretrained:
        rates = config.optimizer
        muon = f" optimizer.muon_lr={rates.muon_lr:g}" if rates.name == "muon" else ""
        log.info(f"Starts    from {config.init_from}, with optimizer.lr={rates.lr:g}{muon}")
        for line in start_from(policy, pretrained):
            log.info(line)
    else:
        say_noise(dataset.source, dataset.noise)
