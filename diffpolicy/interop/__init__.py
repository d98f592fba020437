"""Checkpoints of the original Diffusion Policy code and of LeRobot, as policy folders."""

from pathlib import Path

from diffpolicy.interop.conversion import ForeignPolicy, convert
from diffpolicy.interop.lerobot import CONFIG, WEIGHTS, read_lerobot
from diffpolicy.interop.original import read_original
from diffpolicy.policy import Policy
from diffpolicy.policy.io.storage import save_policy
from diffpolicy.utils import hub
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import staged


def import_policy(location: str, output: Path, ema: bool = True) -> tuple[ForeignPolicy, Policy]:
    """Convert the checkpoint at `location`, and save it in the new folder `output`."""
    is_free = not output.exists() or (output.is_dir() and not any(output.iterdir()))
    require(is_free, f"{output} already exists. Choose a new folder for --output.")
    try:
        foreign = _read(location, ema)
        policy = convert(foreign)
    except UserError as error:
        raise UserError(f"Cannot import {location}. {error}") from error
    with staged(output.resolve()) as draft:
        save_policy(policy, draft, {"Imported from": location})
    return foreign, policy


def _read(location: str, ema: bool) -> ForeignPolicy:
    if hub.is_address(location):
        if not location.endswith(".ckpt"):
            return read_lerobot(location, ema)
        folder, _, name = location.rpartition("/")
        if path := hub.Address.parse(folder).fetch(name):
            return read_original(path, ema)
        raise UserError("The repository has no such file. Check the name.")
    path = Path(location).expanduser()
    require(path.exists(), "It does not exist. Give a `.ckpt` file or LeRobot's folder; on the Hub, hf://owner/name.")
    if path.name in (CONFIG, WEIGHTS):
        path = path.parent
    return read_lerobot(path, ema) if path.is_dir() else read_original(path, ema)
