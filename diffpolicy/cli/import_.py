"""`diffpolicy import`"""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from diffpolicy.cli.output import say
from diffpolicy.interop import import_policy
from diffpolicy.utils.commands import command_line
from diffpolicy.utils.console import log


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(
        "diffpolicy import", description="Convert a checkpoint of the original code or of LeRobot into a policy folder."
    )
    add = parser.add_argument
    add("path", help="the original's .ckpt; LeRobot's run, checkpoint or pretrained_model folder; or hf://owner/name")
    add("--output", type=Path, required=True, help="a new folder for the policy")
    add("--no-ema", action="store_true", help="take the live weights where there are averaged ones too")
    options = parser.parse_args(arguments)

    output = options.output.expanduser()
    foreign, policy = import_policy(options.path, output, ema=not options.no_ema)
    spec, millions = policy.spec, sum(p.numel() for p in policy.parameters()) / 1e6
    say(f"Source    {foreign.origin}")
    say("Observes  " + ", ".join(f"{key} {list(shape)}" for key, shape in spec.obs_shapes.items()))
    if foreign.cameras:
        say("          Cameras are uint8, height x width x channel.")
    say(f"Acts      {policy.n_action_steps} steps of [{spec.action_dim}], from {policy.n_obs_steps} of observations")
    steps, sampler = spec.process["inference_steps"], spec.process["sampler"].upper()
    say(f"Samples   {steps} {sampler} steps through {millions:.1f}M parameters")
    for warning in foreign.warnings:
        log.warning(warning)
    say(f"Policy    {output}", style="bold")
    if spec.env:
        say(f"To evaluate it on Push-T:\n  {command_line('eval', checkpoint=output)}")
