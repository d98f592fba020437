"""The `.ckpt` files of the original Diffusion Policy code, for its three UNet policies."""

import math
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt

from diffpolicy.interop.conversion import Camera, ForeignPolicy, NormStats, Size, Vector
from diffpolicy.interop.inert_pickle import Archive, open_zip, unwrapped
from diffpolicy.interop.settings import Settings
from diffpolicy.interop.state_dicts import Weights, named_backbone, refuse_leftovers, take, without_wrappers
from diffpolicy.models.encoders.pretrained import IMAGENET_MEAN, IMAGENET_STD
from diffpolicy.utils.errors import require

LOW_DIM, HYBRID, IMAGE = "DiffusionUnetLowdimPolicy", "DiffusionUnetHybridImagePolicy", "DiffusionUnetImagePolicy"
COMMON = {"noise_scheduler", "horizon", "n_obs_steps", "n_action_steps", "num_inference_steps", "obs_as_global_cond"}
UNET = {"diffusion_step_embed_dim", "down_dims", "kernel_size", "n_groups", "cond_predict_scale"}
SETTINGS = {
    LOW_DIM: {"model", "obs_dim", "action_dim", "obs_as_local_cond", "pred_action_steps_only", "oa_step_convention"},
    HYBRID: {"shape_meta", "crop_shape", "obs_encoder_group_norm", "eval_fixed_crop", *UNET},
    IMAGE: {"shape_meta", "obs_encoder", *UNET},
}
STEP_ARGUMENTS: dict[str, list[Any]] = {"eta": [0], "use_clipped_model_output": [False]}
"""A policy hands the settings that it does not know to its scheduler's `step`."""
FIXED_SCHEDULER_SETTINGS: dict[str, list[Any]] = {
    "variance_type": ["fixed_small", "fixed_small_log"],
    "set_alpha_to_one": [True],
    "steps_offset": [0],
    "timestep_spacing": ["leading"],
    "thresholding": [False],
    "rescale_betas_zero_snr": [False],
}
DUPLICATES_AND_CONSTANTS = ("nets.0.", "nets.1.", "pool.pos_x", "pool.pos_y")


def read_original(path: Path, ema: bool = True) -> ForeignPolicy:
    with open_zip(path) as file:
        archive = Archive(file)
        content = unwrapped(archive.content)
        is_original = isinstance(content, dict) and {"cfg", "state_dicts"} <= content.keys()
        require(is_original, "It has no `cfg` and `state_dicts`, so the original Diffusion Policy did not write it.")
        config = Settings(content["cfg"])
        policy = config.section("policy")
        kind = _class_name(policy)
        require(kind in SETTINGS, f"It holds a {kind:.100}. Only these can be imported: {', '.join(SETTINGS)}.")
        _check_conditioning(policy, kind)
        averaged = ema and config.has("training") and config.section("training").get("use_ema", bool, False)
        name, saved = "ema_model" if averaged else "model", unwrapped(content["state_dicts"])
        state_dict: Any = unwrapped(saved.get(name)) if isinstance(saved, dict) else None
        require(isinstance(state_dict, dict), f"It has no weights for `{name}`.{' Try --no-ema.' * averaged}")
        weights = without_wrappers(archive.tensors(state_dict))
        # torchvision antialiases by default since 0.17, for torch 2.2. torch writes this record since 2.1.
        antialias = archive.holds("byteorder")

    weights = {name: value for name, value in weights.items() if not name.endswith("_dummy_variable")}
    statistics = take(weights, "normalizer.params_dict.")
    action_shape: tuple[int, ...]
    if kind == LOW_DIM:
        action_shape, unet = (policy.get("action_dim", PositiveInt),), policy.section("model")
    else:
        action_shape, unet = _shape(policy.section("shape_meta").section("action")), policy
    foreign = ForeignPolicy(
        origin=f"the original's {kind}, {'EMA' if averaged else 'live'} weights",
        inputs={},
        action=_vector(statistics, "action", action_shape),
        unet=take(weights, "model."),
        n_groups=unet.get("n_groups", PositiveInt, 8),
        horizon=policy.get("horizon", PositiveInt),
        n_obs_steps=policy.get("n_obs_steps", PositiveInt),
        n_action_steps=policy.get("n_action_steps", PositiveInt),
        process={},
        antialias=antialias,
        pusht_steps=_pusht_steps(config),
    )
    _add_process(foreign, policy)
    add_inputs = {LOW_DIM: _add_low_dim_inputs, HYBRID: _add_hybrid_inputs, IMAGE: _add_image_inputs}[kind]
    add_inputs(foreign, policy, weights, statistics)
    refuse_leftovers(weights)
    return foreign


def _class_name(settings: Settings) -> str:
    return settings.get("_target_", str).rpartition(".")[2]


def _check_conditioning(policy: Settings, kind: str) -> None:
    policy.expect({"obs_as_local_cond": [False], "pred_action_steps_only": [False], **STEP_ARGUMENTS})
    if kind != LOW_DIM:
        policy.expect({"obs_as_global_cond": [True]})
    policy.refuse_others({*COMMON, *SETTINGS[kind], *STEP_ARGUMENTS})
    if kind == LOW_DIM and policy.section("model").has("_target_"):
        network = _class_name(policy.section("model"))
        require(network == "ConditionalUnet1D", f"Its network is a {network:.100}, which is not supported.")


def _add_process(foreign: ForeignPolicy, policy: Settings) -> None:
    scheduler = policy.section("noise_scheduler")
    name = _class_name(scheduler)
    require(name in ("DDPMScheduler", "DDIMScheduler"), f"{name:.100} is not supported; DDPM and DDIM are.")
    levels = scheduler.get("num_train_timesteps", PositiveInt, 1000)
    steps = min(levels, policy.get("num_inference_steps", PositiveInt, levels))
    process = {
        "num_train_timesteps": levels,
        "beta_start": scheduler.get("beta_start", float, 0.0001),
        "beta_end": scheduler.get("beta_end", float, 0.02),
        "beta_schedule": scheduler.get("beta_schedule", str, "linear"),
        "prediction_type": scheduler.get("prediction_type", str, "epsilon"),
        "clip_sample": scheduler.get("clip_sample", bool, True),
    }
    scheduler.expect(FIXED_SCHEDULER_SETTINGS)
    scheduler.refuse_others({*process, *FIXED_SCHEDULER_SETTINGS, "clip_sample_range"})
    foreign.process = process | {"sampler": name[:4].lower(), "inference_steps": steps}
    foreign.clip_range = scheduler.get("clip_sample_range", float, 1.0)
    skipping = name == "DDPMScheduler" and steps < levels
    if skipping or (name == "DDIMScheduler" and process["prediction_type"] == "sample"):
        case = "DDPM with skipped steps" if skipping else "DDIM with prediction_type=sample"
        foreign.warnings.append(
            f"diffusers 0.11, which the original pins, gets {case} wrong. This policy samples as later releases do."
        )


def _pusht_steps(config: Settings) -> int | None:
    if not (config.has("task") and config.section("task").has("env_runner")):
        return 300
    runner = config.section("task").section("env_runner")
    is_pusht = runner.get("_target_", str, "PushT").rpartition(".")[2].startswith("PushT")
    return runner.get("max_steps", PositiveInt, 300) if is_pusht else None


def _add_low_dim_inputs(foreign: ForeignPolicy, policy: Settings, weights: Weights, statistics: Weights) -> None:
    foreign.inputs["obs"] = _vector(statistics, "obs", (policy.get("obs_dim", PositiveInt),))
    foreign.action_delay = 0 if policy.get("oa_step_convention", bool, False) else 1
    foreign.inpainted = None if policy.get("obs_as_global_cond", bool, False) else "obs"


def _add_hybrid_inputs(foreign: ForeignPolicy, policy: Settings, weights: Weights, statistics: Weights) -> None:
    foreign.inputs = _inputs(policy.section("shape_meta"), statistics)
    for key, camera in foreign.cameras.items():
        own = take(weights, f"obs_encoder.obs_nets.{key}.")
        temperature = own.pop("pool.temperature", torch.ones(())).mean()
        camera.weights.update(named_backbone(take(own, "backbone.nets.")))
        camera.weights.update({f"pool.heat.{n}": value / temperature for n, value in take(own, "pool.nets.").items()})
        camera.weights.update({f"out.{name}": value for name, value in take(own, "nets.3.").items()})
        refuse_leftovers({name: value for name, value in own.items() if not name.startswith(DUPLICATES_AND_CONSTANTS)})
    foreign.crop = policy.get("crop_shape", Size, None) if "crop_shape" in policy.names() else (76, 76)
    if foreign.cameras and foreign.crop and not policy.get("eval_fixed_crop", bool, False):
        foreign.warnings.append("With eval_fixed_crop=False the original crops at random. This policy crops centrally.")


def _add_image_inputs(foreign: ForeignPolicy, policy: Settings, weights: Weights, statistics: Weights) -> None:
    encoder = policy.section("obs_encoder")
    name = _class_name(encoder)
    require(name == "MultiImageObsEncoder", f"Its encoder is a {name:.100}, which is not supported.")
    flags = {"random_crop", "use_group_norm", "share_rgb_model", "imagenet_norm"}
    encoder.refuse_others({"shape_meta", "rgb_model", "resize_shape", "crop_shape", *flags})
    if encoder.has("rgb_model"):
        encoder.section("rgb_model").refuse_others({"name", "weights"})
    inputs = _inputs((encoder if encoder.has("shape_meta") else policy).section("shape_meta"), statistics)
    foreign.inputs = dict(sorted(inputs.items(), key=lambda item: (isinstance(item[1], Vector), item[0])))

    def backbone(key: str) -> Weights:
        return {f"backbone.{n}": value for n, value in take(weights, f"obs_encoder.key_model_map.{key}.").items()}

    shared = backbone("rgb") if encoder.get("share_rgb_model", bool, False) else None
    for key, (size, (center, spread), _) in foreign.cameras.items():
        if encoder.get("imagenet_norm", bool, False):  # on top of the normaliser, although that has left [0, 1]
            center, spread = center + spread * torch.tensor(IMAGENET_MEAN), spread * torch.tensor(IMAGENET_STD)
        foreign.inputs[key] = Camera(size, NormStats(center, spread), shared or backbone(key))
    foreign.resize = encoder.get("resize_shape", Size, None)
    # Without random_crop, the original builds a centre crop and then never applies it.
    foreign.crop = encoder.get("crop_shape", Size, None) if encoder.get("random_crop", bool, True) else None
    sizes = [camera.size for camera in foreign.cameras.values()]
    if foreign.resize and any(size[axis] > foreign.resize[axis] for size in sizes for axis in (0, 1)):
        foreign.warnings.append(
            f"torchvision shrinks frames with antialiasing since 0.17. By the file's age, this run was "
            f"{'with' if foreign.antialias else 'without'} it. If not, change encoder.antialias in config.json."
        )


def _inputs(shape_meta: Settings, statistics: Weights) -> dict[str, Vector | Camera]:
    """In the config's order. Cameras have no weights yet."""
    inputs: dict[str, Vector | Camera] = {}
    observations = shape_meta.section("obs")
    for key in observations.names():
        entry = observations.section(key)
        shape = _shape(entry)
        if entry.get("type", Literal["low_dim", "rgb"], "low_dim") == "low_dim":
            inputs[key] = _vector(statistics, key, shape)
        else:
            require(len(shape) == 3 and shape[0] == 3, f"Camera '{key}' has shape {list(shape)}, not [3, H, W].")
            inputs[key] = Camera((shape[1], shape[2]), _norm_stats(statistics, key, 3, periods=[1]), {})
    return inputs


def _shape(entry: Settings) -> tuple[int, ...]:
    return entry.get("shape", tuple[PositiveInt, ...])


def _vector(statistics: Weights, key: str, shape: tuple[int, ...]) -> Vector:
    periods = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    return Vector.of(shape, _norm_stats(statistics, key, periods[0], periods), take(statistics, f"{key}.input_stats."))


def _norm_stats(statistics: Weights, key: str, columns: int, periods: list[int]) -> NormStats:
    """The original's normaliser covers some of the last axes, one of `periods` numbers, and repeats along the rest."""
    require(
        f"{key}.scale" in statistics and f"{key}.offset" in statistics,
        f"Its normaliser has nothing for '{key}'. Use a checkpoint that was saved after training began.",
    )
    scale, offset = (statistics[f"{key}.{part}"].double().flatten() for part in ("scale", "offset"))
    require(
        len(scale) == len(offset) and len(scale) in periods and columns <= 2**20,
        f"Its normaliser has {len(scale)} numbers for '{key}', which does not fit that key's shape in its config.",
    )
    return NormStats(*(part.repeat(columns // len(scale)) for part in (-offset / scale, 1 / scale)))
