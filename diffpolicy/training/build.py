"""Builds a trainer from its settings, saying what it found. Whatever can be refused is refused here."""

import math
from functools import partial
from pathlib import Path

import torch

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.dataset import Dataset, open_dataset
from diffpolicy.data.windows import Windows
from diffpolicy.envs.demos import with_demonstrations
from diffpolicy.evaluation.offline import action_labels, assess
from diffpolicy.evaluation.report import check_env
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import spec_for, windows_for
from diffpolicy.policy.fine_tuning import check_inputs, start_from
from diffpolicy.policy.io.storage import load_policy, read_spec
from diffpolicy.policy.size_limit import SizeLimit
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.recipe.sizes import choose_sizes
from diffpolicy.registry import DENOISERS, ENVS, PROCESSES
from diffpolicy.training.batches import Purpose, generator_for
from diffpolicy.training.ema import Ema
from diffpolicy.training.optimizer import Optimizer
from diffpolicy.training.precision import choose_precision
from diffpolicy.training.trainer import Trainer
from diffpolicy.utils.console import say, warn
from diffpolicy.utils.device import choose_device

STATISTICS_BATCH = 4096
MIN_CROP_AREA = 0.25
MAX_CPU_PIXELS = 256 * 256


def assemble_trainer(config: TrainConfig, checkpoint: Path | None = None) -> Trainer:
    """Writes the keys and sizes that it detects into `config`. A `checkpoint` is for the caller to restore."""
    data, device = config.data, choose_device(config.device)
    PROCESSES.build(config.process)  # their mistakes should not wait for demonstrations to be recorded
    with torch.device("meta"), SizeLimit.for_training():
        DENOISERS.build(config.denoiser, 1, 1)
    source = load_policy(config.init_from, "cpu") if config.init_from and not checkpoint else None
    dataset = open_dataset(with_demonstrations(data, config.env))
    data.obs_keys = data.obs_keys or [key for key in dataset.obs_keys if key not in config.label_keys]
    data.action_keys = dataset.action_keys
    choose_sizes(config, dataset, device)
    spec = spec_for(config, dataset.source, data.obs_keys, data.action_keys, dataset.training)
    if earlier := read_spec(checkpoint / "policy") if checkpoint else source and source.spec:
        # The weights know depth on the scale that they first learnt.
        spec.depth_ranges = {key: earlier.depth_ranges.get(key, own) for key, own in spec.depth_ranges.items()}
    if source:
        check_inputs(spec, source.spec)
    _describe_keys(spec, dataset)
    _warn_about_cameras(spec, device)
    _warn_about_unused_encoder(spec)
    _warn_about_labels(spec)
    if config.env and config.eval.episodes:
        check_env(spec, config.env)
    elif config.env:
        ENVS.check(config.env)

    windows = partial(
        windows_for,
        spec,
        dataset.source,
        action_keys=data.action_keys,
        cache_dir=data.cache_dir,
        pad_after=data.pad_after,
    )
    training = windows(dataset.training, purpose="scaling", episode_weights=dataset.episode_weights)
    policy = _new_policy(config, spec)
    if not checkpoint:
        _initialise(policy, config, training, source)
    policy.to(device)
    dtype = choose_precision(config.train.precision, policy)
    _describe_policy(policy, dtype)
    ema = Ema(policy, **dict(config.ema))
    if config.train.compile:  # after the copy is taken, which rollouts use at many batch sizes
        for network in (policy.denoiser, *policy.encoder.camera_encoders):
            network.compile()
    if spec.cameras or spec.texts:
        training = windows(dataset.training, purpose="loss", episode_weights=dataset.episode_weights)
    trainer = Trainer(
        policy=policy,
        ema=ema,
        optimizer=Optimizer(policy, config.train.steps, dtype is torch.float16, **dict(config.optimizer)),
        training=training,
        validation=windows(dataset.validation, purpose="loss") if dataset.validation else None,
        seed=config.seed,
        dtype=dtype,
        workers=data.workers,
        eval_every=config.eval.every,
        checkpoint_every=config.checkpoint.every,
        **config.train.model_dump(exclude={"stop_at", "precision", "compile"}),
    )
    if (held_out := trainer.validation) and not config.env:
        held_out = windows(dataset.validation, purpose="prediction") if spec.locator else held_out
        labels = action_labels(dataset.source, dataset.action_keys)

        def assess_offline(policy: Policy, folder: Path) -> dict[str, float]:
            return assess(policy, held_out, labels, folder).summary()

        trainer.assess = assess_offline
    return trainer


def _new_policy(config: TrainConfig, spec: PolicySpec) -> Policy:
    torch.manual_seed(generator_for(config.seed, Purpose.WEIGHTS).initial_seed())
    with SizeLimit.for_training():
        policy = Policy(spec)
    with torch.no_grad():  # for what only shows when frames flow through an encoder
        size = {key: spec.image.resize or shape[:2] for key, shape in spec.cameras.items()}
        for key, encoder in policy.eval().encoder.cameras.items():
            encoder(policy.encoder.prepare(torch.zeros(1, spec.camera_steps, 3, *size[key], dtype=torch.uint8), None))
    return policy.train()


def _initialise(policy: Policy, config: TrainConfig, training: Windows, source: Policy | None) -> None:
    batches = map(training.batch, torch.arange(len(training)).split(STATISTICS_BATCH))
    policy.eval().fit_normalizers(batches, generator_for(config.seed, Purpose.STATISTICS))
    if source:
        start_from(policy, source)
        rates = config.optimizer
        muon = f" optimizer.muon_lr={rates.muon_lr:g}" if rates.name == "muon" else ""
        say(f"Starts    from {config.init_from}, with optimizer.lr={rates.lr:g}{muon}")
    else:
        for encoder in dict.fromkeys(policy.encoder.cameras.values()):
            encoder.load_pretrained()
    policy.train()


def _describe_keys(spec: PolicySpec, dataset: Dataset) -> None:
    shapes = {key: "(text)" if key in spec.texts else list(shape) for key, shape in spec.obs_shapes.items()}
    say("Observes  " + ", ".join(f"{key} {shape}" for key, shape in shapes.items()))
    if spec.labels:
        say(f"Labels    {', '.join(spec.labels)}: in training only")
    say(f"Acts      {', '.join(dataset.action_keys)} [{spec.action_dim}]")


def _warn_about_cameras(spec: PolicySpec, device: torch.device) -> None:
    for key, shape in spec.cameras.items():
        size = spec.image.resize or shape[:2]
        seen = math.prod(spec.image.crop or size)
        if (kept := seen / math.prod(size)) < MIN_CROP_AREA:
            warn(f"image.crop keeps about {kept:.0%} of each {list(size)} frame of '{key}'. Set image.resize first.")
        elif device.type == "cpu" and seen > MAX_CPU_PIXELS:
            warn(f"Frames of {list(size)} from '{key}' will be slow on a CPU. Try 'image.resize=[96,128]'.")


def _warn_about_labels(spec: PolicySpec) -> None:
    for label, transform in spec.transforms.items():
        if transform and transform["name"] == "mirror":
            for key in (key for key in spec.auxiliary.keys if key not in (*transform["points"], *transform["poses"])):
                warn(
                    f"Frames are mirrored, and the label '{key}' is not. If it is a position, add it to "
                    f"transforms.{label}.points or .poses, or else set transforms.{label}=null."
                )


def _warn_about_unused_encoder(spec: PolicySpec) -> None:
    image = spec.image
    is_customised = spec.encoder["name"] != "causal_video" or image.crop or image.shift or image.colour_jitter
    if spec.locator and not spec.encoded_cameras and is_customised:
        warn("The locator reads the only camera, so the encoder and the augmentation under `image` go unused.")


def _describe_policy(policy: Policy, dtype: torch.dtype) -> None:
    spec, millions = policy.spec, sum(p.numel() for p in policy.parameters()) / 1e6
    parts = ["locator"] * bool(spec.locator) + [spec.encoder["name"]] * bool(spec.encoded_cameras)
    parts += [spec.denoiser["name"], spec.process["name"]]
    threads = f" ({torch.get_num_threads()} threads)" if policy.device.type == "cpu" else ""
    precision = str(dtype).removeprefix("torch.")
    say(f"Policy    {', '.join(parts)}: {millions:.2f}M parameters, {precision} on {policy.device}{threads}")
    if transforms := [transform["name"] for transform in spec.transforms.values() if transform]:
        say(f"Applies   {', '.join(transforms)}")
