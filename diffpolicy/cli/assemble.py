"""Builds a trainer from its settings, saying what it found. Whatever can be refused is refused here."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from diffpolicy.cli.dataset import open_dataset
from diffpolicy.cli.schema import TrainConfig
from diffpolicy.console import say, warn
from diffpolicy.data.images import CameraReader
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.windows import Windows
from diffpolicy.evaluation.rollout import check_compatible
from diffpolicy.policy import Policy
from diffpolicy.policy.device import choose_device
from diffpolicy.policy.spec import PolicyDesign, PolicySpec
from diffpolicy.registry import DENOISERS, ENVS, PROCESSES, validate
from diffpolicy.training.batches import Purpose, generator_for
from diffpolicy.training.ema import Ema
from diffpolicy.training.optimizer import Optimizer
from diffpolicy.training.precision import choose_precision
from diffpolicy.training.trainer import Trainer

STATISTICS_BATCH = 4096
LEAST_SENSIBLE_CROP = 0.25
MOST_PIXELS_FOR_A_CPU = 256 * 256


def assemble_trainer(config: TrainConfig) -> Trainer:
    data, device = config.data, choose_device(config.device)
    PROCESSES.build(config.process)  # their mistakes should not wait for demonstrations to be recorded
    with torch.device("meta"):
        DENOISERS.build(config.denoiser, 1, 1)
    dataset = open_dataset(data)
    source, action_keys = dataset.source, dataset.action_keys
    training, validation = dataset.training, dataset.validation
    spec = _policy_spec(config, source, dataset.obs_keys, action_keys)
    say("Observes  " + ", ".join(f"{key} {list(shape)}" for key, shape in spec.obs_shapes.items()))
    say(f"Acts      {', '.join(action_keys)} [{spec.action_dim}]")
    _warn_about_cameras(spec, device)
    env = config.env and ENVS.build(config.env)
    if env and config.eval.episodes:
        check_compatible(spec, env)

    windows = partial(
        Windows,
        source,
        vector_keys=list(spec.vectors),
        action_keys=action_keys,
        horizon=spec.policy.horizon,
        n_obs_steps=spec.policy.n_obs_steps,
        pad_after=data.pad_after,
        camera_steps=spec.camera_steps,
        cache_dir=data.cache_dir,
    )
    vectors_only = windows(training)
    torch.manual_seed(generator_for(config.seed, Purpose.WEIGHTS).initial_seed())
    policy = Policy(spec)
    policy.fit_normalizers(
        map(vectors_only.batch, torch.arange(len(vectors_only)).split(STATISTICS_BATCH)),
        generator_for(config.seed, Purpose.STATISTICS),
    )
    policy.to(device)
    if spec.cameras:  # one prediction, for what only shows when frames flow through the encoder
        blank = {key: torch.zeros(1, policy.n_obs_steps, *s, dtype=torch.uint8) for key, s in spec.obs_shapes.items()}
        policy.eval().predict(blank, seed=0)
        policy.train()
    cameras = [CameraReader(source, key, spec.image.resize, spec.image.letterbox) for key in spec.cameras]
    dtype = choose_precision(config.train.precision, policy)
    _describe(policy, dtype)
    ema = Ema(policy, **dict(config.ema))
    if config.train.compile:  # after the copy is taken, which rollouts use at many batch sizes
        for network in (policy.denoiser, *policy.encoder.camera_encoders):
            network.compile()
    return Trainer(
        policy=policy,
        ema=ema,
        optimizer=Optimizer(policy, config.train.steps, dtype is torch.float16, **dict(config.optimizer)),
        training=windows(training, cameras=cameras) if cameras else vectors_only,
        validation=windows(validation, cameras=cameras) if validation else None,
        seed=config.seed,
        dtype=dtype,
        workers=data.workers,
        eval_every=config.eval.every,
        checkpoint_every=config.checkpoint.every,
        **config.train.model_dump(exclude={"stop_at", "precision", "compile", "accumulation"}),
    )


def _policy_spec(
    design: PolicyDesign, source: EpisodeSource, obs_keys: Sequence[str], action_keys: Sequence[str]
) -> PolicySpec:
    observed = {key: source.keys[key] for key in obs_keys}
    shapes = {
        "vectors": {key: info.shape for key, info in observed.items() if info.kind == "vector"},
        "cameras": {key: info.image_shape for key, info in observed.items() if info.kind == "image"},
        "action_dim": sum(math.prod(source.keys[key].shape) for key in action_keys),
    }
    return validate(PolicySpec, design.model_dump(include=set(PolicyDesign.model_fields)) | shapes)


def _warn_about_cameras(spec: PolicySpec, device: torch.device) -> None:
    for key, shape in spec.cameras.items():
        size = spec.image.resize or shape[:2]
        seen = math.prod(spec.image.crop or size)
        if (kept := seen / math.prod(size)) < LEAST_SENSIBLE_CROP:
            warn(f"image.crop keeps about {kept:.0%} of each {list(size)} frame of '{key}'. Set image.resize first.")
        elif device.type == "cpu" and seen > MOST_PIXELS_FOR_A_CPU:
            warn(f"Frames of {list(size)} from '{key}' will be slow on a CPU. Try 'image.resize=[96,128]'.")


def _describe(policy: Policy, dtype: torch.dtype) -> None:
    spec, millions = policy.spec, sum(p.numel() for p in policy.parameters()) / 1e6
    parts = [spec.encoder["name"]] * bool(spec.cameras) + [spec.denoiser["name"], spec.process["name"]]
    threads = f" ({torch.get_num_threads()} threads)" if policy.device.type == "cpu" else ""
    precision = str(dtype).removeprefix("torch.")
    say(f"Policy    {', '.join(parts)}: {millions:.2f}M parameters, {precision} on {policy.device}{threads}")
    if transforms := [transform["name"] for transform in spec.transforms.values() if transform]:
        say(f"Applies   {', '.join(transforms)}")
