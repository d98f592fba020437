"""`diffpolicy import`"""

import math
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import torch

from diffpolicy.cli.help import command_line
from diffpolicy.interop.conversion import ForeignPolicy, convert
from diffpolicy.interop.lerobot import CONFIG, WEIGHTS, read_lerobot
from diffpolicy.interop.original import read_original
from diffpolicy.policy import Policy
from diffpolicy.policy.io import hub
from diffpolicy.policy.io.storage import save_policy
from diffpolicy.utils.console import say, warn
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import staged

MAX_TRIAL_SIZE = 2**29
"""Numbers in one observation history; eight cameras of 4K over two steps stay below it."""


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(
        "diffpolicy import", description="Convert a checkpoint of the original code or of LeRobot into a policy folder."
    )
    parser.add_argument(
        "path",
        help="the original's .ckpt; LeRobot's run, checkpoint or pretrained_model folder; or either as hf://owner/name",
    )
    parser.add_argument("--output", type=Path, required=True, help="a new folder for the policy")
    parser.add_argument("--no-ema", action="store_true", help="take the live weights where there are averaged ones too")
    options = parser.parse_args(arguments)
    output = options.output.expanduser()
    require(
        not output.exists() or (output.is_dir() and not any(output.iterdir())),
        f"{output} already exists. Choose a new folder for --output.",
    )
    try:
        foreign = _read(options.path, ema=not options.no_ema)
        policy = convert(foreign)
        _try_out(policy)
    except UserError as error:
        raise UserError(f"Cannot import {options.path}. {error}") from error
    with staged(output.resolve()) as draft:
        save_policy(policy, draft, {"Imported from": options.path})
    _describe(foreign, policy, output)


def _read(location: str, ema: bool) -> ForeignPolicy:
    if hub.is_address(location):
        if not location.endswith(".ckpt"):
            return read_lerobot(location, ema)
        folder, _, name = location.rpartition("/")
        if path := hub.HubFolder.parse(folder).fetch(name):
            return read_original(path, ema)
        raise UserError("The repository has no such file. Check the name.")
    path = Path(location).expanduser()
    require(path.exists(), "It does not exist. Give a `.ckpt` file or LeRobot's folder; on the Hub, hf://owner/name.")
    if path.name in (CONFIG, WEIGHTS):
        path = path.parent
    return read_lerobot(path, ema) if path.is_dir() else read_original(path, ema)


def _try_out(policy: Policy) -> None:
    """Encode one blank observation, for what only shows when frames flow through the encoder."""
    shapes = {key: (1, policy.n_obs_steps, *shape) for key, shape in policy.spec.obs_shapes.items()}
    require(sum(map(math.prod, shapes.values())) <= MAX_TRIAL_SIZE, f"Its observations are too large: {shapes}.")
    policy.encode_obs({key: torch.zeros(shape, dtype=torch.uint8) for key, shape in shapes.items()})


def _describe(foreign: ForeignPolicy, policy: Policy, output: Path) -> None:
    spec, millions = policy.spec, sum(p.numel() for p in policy.parameters()) / 1e6
    say(f"Source    {foreign.origin}")
    say("Observes  " + ", ".join(f"{key} {list(shape)}" for key, shape in spec.obs_shapes.items()))
    if spec.cameras:
        say("          Cameras are uint8, height x width x channel.")
    say(f"Acts      {policy.n_action_steps} steps of [{spec.action_dim}], from {policy.n_obs_steps} of observations")
    steps, sampler = spec.process["inference_steps"], spec.process["sampler"].upper()
    say(f"Samples   {steps} {sampler} steps through {millions:.1f}M parameters")
    for warning in foreign.warnings:
        warn(warning)
    say(f"Policy    {output}", style="bold")
    if spec.env:
        say(f"To evaluate it on Push-T:\n  {command_line('eval', checkpoint=output)}")
