"""Policy folders: `config.json` and `model.safetensors`, which load with no dataset, Hydra or pickle."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch

from diffpolicy.config.migrations import migrate_policy
from diffpolicy.config.settings import flatten
from diffpolicy.core.fused.build import load_kernel
from diffpolicy.modalities.image import MAX_CPU_PIXELS
from diffpolicy.models.weights import first_misfit, load_finite
from diffpolicy.policy.io.model_card import Facts, write_card
from diffpolicy.policy.policy import Policy
from diffpolicy.policy.size_limit import SizeLimit
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import AUTO, validate
from diffpolicy.robot import RobotSpec
from diffpolicy.utils import hub
from diffpolicy.utils.device import choose_device
from diffpolicy.utils.errors import UserError, memory_errors_as_user_errors, require
from diffpolicy.utils.files import check_version, read_json, write_json
from diffpolicy.utils.tensor_files import read_tensors, write_tensors

FORMAT_VERSION = 4
CONFIG, WEIGHTS = "config.json", "model.safetensors"
SMALL_FRAME_SIDE = 64
MAX_CPU_PARAMETERS = 4_000_000
ALWAYS_STORED = (
    *("policy.horizon", "policy.n_obs_steps", "policy.n_action_steps", "policy.normalize", "policy.obs_mlp"),
    *("image.resize", "image.letterbox", "image.crop", "image.history", "process.inference_steps", "transforms"),
    *("policy.waypoint_stride", "image.shift", "continuity.steps", "continuity.smoothing", "objectives"),
    "policy.far_weight",
)


def save_policy(policy: Policy, folder: Path, facts: Facts | None = None) -> None:
    """`facts` go on the model card, as in `{"Dataset": path, "Episodes": 200, "Training steps": 3000}`."""
    folder.mkdir(parents=True)
    write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, **policy.spec.model_dump(mode="json")})
    write_tensors(folder / WEIGHTS, policy.state_dict())
    write_card(folder, policy, facts or {})


@memory_errors_as_user_errors("The policy does not fit. Free some, or choose another device, such as device=cpu.")
def load_policy(path: str | Path, device: str = "auto", **changes: Mapping[str, Any]) -> Policy:
    """`changes` override saved settings by section, as in `process={"inference_steps": 4}`."""
    # Trying a GPU starts CUDA, which takes seconds and keeps memory there, so `auto` waits until it needs one.
    target, folder = choose_device("cpu" if device == "auto" else device), find_policy(path)
    spec = read_spec(folder)
    if settings := changes.pop("robot", None):
        changes["robot"] = (spec.robot or RobotSpec.unknown(spec.action_dim)).with_settings(settings).model_dump()
    if changes:
        config = spec.model_dump(mode="json")
        spec = validate(PolicySpec, config | {key: (config[key] or {}) | dict(new) for key, new in changes.items()})
    weights = read_tensors(folder / WEIGHTS)
    try:
        # Initialising layers must not move the caller's random state.
        with torch.random.fork_rng(devices=[]), SizeLimit.beside(weights):
            policy = Policy(spec)
    except ValueError as error:
        raise UserError(f"Cannot build the policy of {folder / CONFIG}: {error}") from error
    if misfit := first_misfit(weights, policy):
        raise UserError(f"The weights in {folder} do not fit its {CONFIG}: {misfit}. Restore both files.")
    load_finite(weights, policy, folder / WEIGHTS)
    if device == "auto" and not _is_quicker_on_a_cpu(policy):
        target = choose_device(device)
    _check_sizes(policy.to(target).eval().requires_grad_(False), folder)
    return policy


def _is_quicker_on_a_cpu(policy: Policy) -> bool:
    """The CPU's kernel has finished a small policy's chunk long before a GPU has been told all its steps."""
    pixels = sum(math.prod(size) * policy.spec.modalities[key].steps for key, size in policy.spec.frame_sizes.items())
    is_small = sum(each.numel() for each in policy.parameters()) < MAX_CPU_PARAMETERS and pixels <= MAX_CPU_PIXELS
    return is_small and bool(load_kernel())


def find_policy(path: str | Path) -> Path:
    """The policy folder in a run folder (its newest checkpoint) or a checkpoint, or `path` itself.

    For `hf://owner/name[@revision][/folder]` it is a folder in the Hub's cache, downloaded if need be.
    """
    if hub.is_address(path):
        return _download(hub.Address.parse(path))
    path = Path(path).expanduser()
    require(path.exists(), f"{path} does not exist. Give a run folder, a checkpoint or a policy folder.")
    newest = [checkpoint / "policy" for checkpoint in list_checkpoints(path).values()][-1:]
    for folder in (path, path / "policy", *newest):
        if (folder / CONFIG).is_file():
            return folder
    raise UserError(f"{path} holds no policy. Give a run folder with a checkpoint, a checkpoint or a policy folder.")


def list_checkpoints(run_dir: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    found = (re.fullmatch(r"step_(\d+)", path.name) for path in (run_dir / "checkpoints").glob("step_*"))
    return dict(sorted((int(match[1]), run_dir / "checkpoints" / match[0]) for match in found if match))


def read_spec(folder: Path) -> PolicySpec:
    config = read_json(path := folder / CONFIG)
    version = config.pop("format_version", None)
    require(version is not None, f"{path} has no format_version. A LeRobot policy needs `diffpolicy import` first.")
    check_version(path, version, FORMAT_VERSION)
    try:
        stored = flatten(config := migrate_policy(config, version))
        for key in ALWAYS_STORED:  # a default in place of a lost setting would make another policy
            require(stored.get(key, AUTO) != AUTO, f"{key} needs a value.")
        return validate(PolicySpec, config)
    except UserError as error:
        problems = "\n".join(shorten(line, 300) for line in str(error).splitlines()[:4])
        raise UserError(f"{path} does not describe a policy. Correct or restore it.\n{problems}") from None


def _download(given: hub.Address) -> Path:
    for remote in (given, replace(given, parts=(*given.parts, "policy"))):
        if config := remote.fetch(CONFIG):
            read_spec(config.parent)  # before the weights, which may be gigabytes of another kind of model
            require(remote.pinned_to(config).fetch(WEIGHTS), f"{given.address} has no {WEIGHTS}. Upload it too.")
            return config.parent
    raise UserError(f"{given.address} has no {CONFIG}. Name the policy's folder, as in hf://{given.repo}/FOLDER.")


@torch.no_grad()
def _check_sizes(policy: Policy, folder: Path) -> None:
    """Try the sizes that no weight records: the horizon, and frames that may be too small for their encoder."""
    spec, zeros = policy.spec, partial(torch.zeros, device=policy.device)
    try:
        for key in spec.cameras.keys() & policy.encoder.by_key.keys():
            size = spec.image.crop or spec.image.resize or spec.cameras[key][:2]
            if min(size) < SMALL_FRAME_SIDE:
                policy.encoder.by_key[key](zeros(1, spec.obs_steps[key], 3, *size))
        blank = zeros(1, policy.horizon, policy.sample_dim)
        noisy, timestep, _ = policy.process.corrupt(blank, blank, torch.Generator())
        policy.denoiser(noisy, timestep, zeros(1, policy.encoder.output_dim))
    except (ValueError, RuntimeError) as error:
        raise UserError(f"The horizon or image size in {folder} does not suit its networks.\n{error}") from error
