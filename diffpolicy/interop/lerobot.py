"""LeRobot's diffusion policies: `config.json` and `model.safetensors`, with processors beside them since 0.4."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt

from diffpolicy.interop.conversion import Camera, ForeignPolicy, NormStats, Size, Vector
from diffpolicy.interop.settings import Settings
from diffpolicy.interop.state_dicts import Weights, named_backbone, refuse_leftovers, take, without_wrappers
from diffpolicy.utils import hub
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import read_json
from diffpolicy.utils.tensor_files import read_tensors

Files = Callable[[str], Path | None]
"""Finds one of a policy's files by name."""
CONFIG, WEIGHTS, LIVE, AVERAGED = "config.json", "model.safetensors", "pretrained_model", "pretrained_model_ema"
STATE, ACTION = "observation.state", "action"
STATISTICS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
NEUTRAL_STEPS = {"to_batch_processor", "device_processor"}


class Normalization(NamedTuple):
    """One direction of LeRobot's normalisation."""

    modes: Settings
    """By the type of a feature."""
    statistics: Callable[[str], Weights]
    """By key, then by name."""
    eps: float = 1e-8
    only: list[str] | None = None
    eps_widens_ranges: bool = False


def read_lerobot(path: str | Path, ema: bool = True) -> ForeignPolicy:
    """`path` is a policy's folder, a checkpoint, a run (its last checkpoint) or a Hub address."""
    files, place = _on_hub(path, ema) if hub.is_address(path) else _on_disk(Path(path), ema)
    config = Settings(read_json(_needed(files, CONFIG)))
    require(not config.has("format_version"), "It is one of diffpolicy's own policies already. Use it as it is.")
    require(not config.has("input_shapes"), "It has `input_shapes`, from before February 2025. Use a later LeRobot's.")
    kind = config.get("type", str)
    require(kind == "diffusion", f"It holds LeRobot's '{kind:.100}' policy. Only 'diffusion' can be imported.")
    config.get("vision_backbone", Literal["resnet18", "resnet34", "resnet50"], None)
    config.expect({"use_peft": [False]})

    weights = without_wrappers(read_tensors(_needed(files, WEIGHTS)))
    inputs_norm, action_norm, old_names = _normalizations(files, config, weights)
    inputs = _inputs(config, weights, inputs_norm)
    action_shape = config.section("output_features").section(ACTION).get("shape", tuple[PositiveInt])
    levels = config.get("num_train_timesteps", PositiveInt)
    resize, crop = _resize_and_crop(config)
    foreign = ForeignPolicy(
        origin=f"LeRobot's diffusion policy in {place}",
        inputs={old_names.get(key, key): value for key, value in inputs.items()},
        action=_vector(action_norm, ACTION, "ACTION", action_shape),
        unet={_unet_name(name): value for name, value in take(weights, "diffusion.unet.").items()},
        n_groups=config.get("n_groups", PositiveInt),
        horizon=config.get("horizon", PositiveInt),
        n_obs_steps=config.get("n_obs_steps", PositiveInt),
        n_action_steps=config.get("n_action_steps", PositiveInt),
        process={
            "num_train_timesteps": levels,
            "beta_start": config.get("beta_start", float, 0.0001),
            "beta_end": config.get("beta_end", float, 0.02),
            "beta_schedule": config.get("beta_schedule", str),
            "prediction_type": config.get("prediction_type", str),
            "clip_sample": config.get("clip_sample", bool),
            "sampler": config.get("noise_scheduler_type", Literal["DDPM", "DDIM"]).lower(),
            "inference_steps": config.get("num_inference_steps", PositiveInt, levels),
        },
        clip_range=config.get("clip_sample_range", PositiveFloat, 1.0),
        resize=resize,
        crop=crop,
        pusht_steps=300,
    )
    require(len(foreign.inputs) == len(inputs), "Its preprocessor's rename_map gives two observations one name.")
    refuse_leftovers(weights)
    return foreign


def _subfolders(ema: bool) -> list[str]:
    """Where a policy may lie in a checkpoint."""
    return ["", AVERAGED, LIVE] if ema else ["", LIVE]


def _on_disk(path: Path, ema: bool) -> tuple[Files, str]:
    checkpoints = path if path.name == "checkpoints" else path / "checkpoints"
    numbered = [folder for folder in checkpoints.glob("*") if re.fullmatch("[0-9]+", folder.name)]
    newest_first = sorted(numbered, key=lambda folder: -int(folder.name))
    for checkpoint in (path, checkpoints / "last", *newest_first):
        for folder in (checkpoint / name for name in _subfolders(ema)):
            if (folder / WEIGHTS).exists() or (folder / CONFIG).exists():
                return partial(_find_file, folder), str(folder)
    originals = sorted([*path.glob("*.ckpt"), *checkpoints.glob("*.ckpt")])
    raise UserError(
        f"Give one of the checkpoints in it, such as {originals[-1]}."
        if originals
        else f"It holds no {CONFIG} and {WEIGHTS}. Give a `.ckpt` file, or LeRobot's run, checkpoint or {LIVE} folder."
    )


def _find_file(folder: Path, name: str) -> Path | None:
    """The EMA's folder may have only weights, and leave the other files to the live one."""
    if folder.name == AVERAGED and name != WEIGHTS and not (folder / name).is_file():
        folder = folder.with_name(LIVE)
    return folder / name if (folder / name).is_file() else None


def _on_hub(address: str | Path, ema: bool) -> tuple[Files, str]:
    given = hub.Address.parse(address)
    for name in _subfolders(ema):
        remote = replace(given, parts=(*given.parts, name) if name else given.parts)
        if config := remote.fetch(CONFIG):
            return remote.pinned_to(config).fetch, f"{given.address}/{name}".rstrip("/")
    raise UserError(f"It has no {CONFIG}. Name the policy's folder, as in hf://{given.repo}/checkpoints/010000/{LIVE}.")


def _needed(files: Files, name: str) -> Path:
    require(re.fullmatch(r"\w[\w.-]*", name), f"It names a file outside its folder, {name!r:.100}.")
    if path := files(name):
        return path
    raise UserError(f"It has no {name}. Copy the whole folder.")


def _normalizations(
    files: Files, config: Settings, weights: Weights
) -> tuple[Normalization, Normalization, dict[str, str]]:
    """Of observations and of actions, and the name that each renamed observation has before the preprocessor."""
    inputs, outputs = take(weights, "normalize_inputs.buffer_"), take(weights, "unnormalize_outputs.buffer_")
    take(weights, "normalize_targets.buffer_")
    if files("policy_preprocessor.json"):
        inputs_norm, old_names = _processor(files, "policy_preprocessor.json", "normalizer_processor")
        return inputs_norm, _processor(files, "policy_postprocessor.json", "unnormalizer_processor")[0], old_names
    modes = config.section("normalization_mapping")
    return (
        Normalization(modes, lambda key: take(dict(inputs), f"{key.replace('.', '_')}."), eps_widens_ranges=True),
        Normalization(modes, lambda key: take(dict(outputs), f"{key}.")),
        {},
    )


def _processor(files: Files, file: str, normalizer: str) -> tuple[Normalization, dict[str, str]]:
    found = []
    old_names: dict[str, str] = {}
    for entry in Settings(read_json(_needed(files, file))).get("steps", list[dict[str, Any]]):
        step, options = Settings(entry, "steps"), Settings(entry.get("config") or {}, "steps.config")
        name = step.get("registry_name", str, None) or step.get("class", str)
        if name == normalizer:
            found.append((step.get("state_file", str, None), options))
        elif name == "rename_observations_processor" and not found:
            old_names |= {new: old for old, new in options.get("rename_map", dict[str, str], {}).items()}
        else:
            harmless = name in NEUTRAL_STEPS or not options.get("enabled", bool, True)
            require(harmless, f"The step '{name:.100}' in its {file} is not supported.")
    require(len(found) == 1, f"Its {file} has {len(found)} steps named {normalizer}, not one.")
    state_file, options = found[0]
    statistics = read_tensors(_needed(files, state_file)) if state_file else {}
    normalization = Normalization(
        options.section("norm_map"),
        lambda key: take(dict(statistics), f"{key}."),
        options.get("eps", float, 1e-8),
        options.get("normalize_observation_keys", list[str], None),
    )
    return normalization, old_names


def _inputs(config: Settings, weights: Weights, normalization: Normalization) -> dict[str, Vector | Camera]:
    """The state, the cameras, then the environment's state. LeRobot's policy ignores any other feature."""
    features = config.section("input_features")
    kinds = {key: features.section(key).get("type", str) for key in features.names()}
    cameras = [key for key, kind in kinds.items() if kind == "VISUAL"]
    environment = [key for key, kind in kinds.items() if kind == "ENV"][:1]
    separate = config.get("use_separate_rgb_encoder_per_camera", bool, False)
    shared = None if separate else _encoder(take(weights, "diffusion.rgb_encoder."))
    inputs: dict[str, Vector | Camera] = {}
    for key in [STATE] * (STATE in kinds) + cameras + environment:
        shape = features.section(key).get("shape", tuple[PositiveInt, ...])
        if key in cameras:
            require(len(shape) == 3 and shape[0] == 3, f"Camera '{key}' has shape {list(shape)}, not [3, H, W].")
            own = shared or _encoder(take(weights, f"diffusion.rgb_encoder.{cameras.index(key)}."))
            inputs[key] = Camera(shape[1:], _norm_stats(normalization, key, "VISUAL", 3), own)
        else:
            inputs[key] = _vector(normalization, key, kinds[key], shape)
    return inputs


def _encoder(weights: Weights) -> Weights:
    weights.pop("pool.pos_grid", None)
    backbone = named_backbone(take(weights, "backbone."))
    return backbone | {name.replace("pool.nets.", "pool.heat."): value for name, value in weights.items()}


def _unet_name(name: str) -> str:
    name = name.replace(".conv1.", ".blocks.0.").replace(".conv2.", ".blocks.1.")
    return re.sub(r"^((?:down|up)_modules\.\d+\.2)\.", r"\1.conv.", name)


def _resize_and_crop(config: Settings) -> tuple[Size | None, Size | None]:
    resize, ratio = config.get("resize_shape", Size, None), config.get("crop_ratio", PositiveFloat, None)
    if resize and ratio:
        return resize, (int(resize[0] * ratio), int(resize[1] * ratio)) if ratio < 1 else None
    return resize, config.get("crop_shape", Size, None)


def _vector(normalization: Normalization, key: str, kind: str, shape: tuple[int, ...]) -> Vector:
    return Vector.of(shape, _norm_stats(normalization, key, kind, math.prod(shape)), normalization.statistics(key))


def _norm_stats(normalization: Normalization, key: str, kind: str, columns: int) -> NormStats:
    """A constant column gives what it gave in LeRobot, but a slightly different value is not magnified by 1 / eps."""
    require(columns <= 2**20, f"'{key}' has {columns} numbers, more than a policy's vector can have.")
    mode = normalization.modes.get(kind, Literal["IDENTITY", *STATISTICS], "IDENTITY")
    if mode == "IDENTITY" or (key != ACTION and normalization.only is not None and key not in normalization.only):
        return NormStats(torch.zeros(columns), torch.ones(columns))
    statistics = normalization.statistics(key)
    for name in STATISTICS[mode]:
        require(
            name in statistics and statistics[name].numel() == columns and statistics[name].isfinite().all(),
            f"It has no usable {name} of '{key}' for {mode}. From LeRobot 0.4 on, that is in the files named "
            "policy_preprocessor* and policy_postprocessor*. Copy the whole folder, from a policy that was trained.",
        )
    first, second = (statistics[name].double().flatten() for name in STATISTICS[mode])
    if mode == "MEAN_STD":
        require(kind != "VISUAL" or second.all(), f"Camera '{key}' has a colour that never varied.")
        return NormStats(first, second if key == ACTION else torch.where(second == 0, 0, second + normalization.eps))
    constant = first == second
    spread = (second - first + normalization.eps * normalization.eps_widens_ranges) / 2
    spread = torch.where(constant, 0.0 if key == ACTION else 1.0, spread)  # LeRobot shows a constant input as -1
    return NormStats(first + spread, spread)
