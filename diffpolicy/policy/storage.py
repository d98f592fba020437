"""Policy folders: `config.json` and `model.safetensors`, which load with no dataset, Hydra or pickle."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from diffpolicy.errors import UserError, require
from diffpolicy.files import read_versioned_json, write_json
from diffpolicy.policy.device import choose_device
from diffpolicy.policy.policy import Policy
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import validate

FORMAT_VERSION = 1


def save_policy(policy: Policy, folder: Path) -> None:
    folder.mkdir(parents=True)
    write_json(folder / "config.json", {"format_version": FORMAT_VERSION, **policy.spec.model_dump(mode="json")})
    write_tensors(folder / "model.safetensors", policy.state_dict())


def load_policy(path: str | Path, device: str = "auto", **changes: Mapping[str, Any]) -> Policy:
    """`changes` override saved settings by section, as in `process={"inference_steps": 4}`."""
    folder = find_policy(Path(path).expanduser())
    config = read_versioned_json(folder / "config.json", FORMAT_VERSION)
    spec = validate(PolicySpec, config)
    if changes:
        spec = validate(PolicySpec, config | {name: config[name] | dict(new) for name, new in changes.items()})
    with torch.random.fork_rng(devices=[]):  # initialising layers must not move the caller's random state
        policy = Policy(spec)
    try:
        policy.load_state_dict(read_tensors(folder / "model.safetensors"))
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:300]
        raise UserError(f"The weights in {folder} do not fit its config.json ({cause}). Restore both files.") from error
    return policy.to(choose_device(device)).eval().requires_grad_(False)


def find_policy(path: Path) -> Path:
    """The policy folder in a run folder (its newest checkpoint) or a checkpoint, or `path` itself."""
    require(path.exists(), f"{path} does not exist. Give a run folder, a checkpoint or a policy folder.")
    newest = [checkpoint / "policy" for checkpoint in list_checkpoints(path).values()][-1:]
    for folder in (path, path / "policy", *newest):
        if (folder / "config.json").is_file():
            return folder
    raise UserError(
        f"{path} holds no policy. Give a run folder that has a checkpoint, a checkpoint or a policy folder."
    )


def list_checkpoints(run_dir: Path) -> dict[int, Path]:
    """A run's checkpoints by step, oldest first."""
    found = (re.fullmatch(r"step_(\d+)", path.name) for path in (run_dir / "checkpoints").glob("step_*"))
    return dict(sorted((int(match[1]), run_dir / "checkpoints" / match[0]) for match in found if match))


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # Written by Python, so that the file gets the user's permissions and a full disk is an OSError.
    path.write_bytes(save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it, or use an earlier checkpoint.") from error
