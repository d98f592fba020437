"""`export` and `import`: policies to and from other formats."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from shlex import quote

from diffpolicy.cli.help import new_parser
from diffpolicy.cli.output import say
from diffpolicy.utils.commands import command_line
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import import_extra, require

DEFAULT_OUTPUTS = {"onnx": "policy.onnx", "lerobot": "lerobot_policy"}
MIN_REPORTED = 1e-6  # the check does not count the actions' own rounding


def run_export(arguments: Sequence[str]) -> None:
    parser = new_parser("export")
    add = parser.add_argument
    add("path", help="a run folder, a checkpoint, a policy folder or hf://owner/name")
    add("--format", choices=DEFAULT_OUTPUTS, default="onnx", help="default: %(default)s")
    add("--output", type=Path, help=f"the file or folder (default: {' or '.join(DEFAULT_OUTPUTS.values())})")
    add("--overwrite", action="store_true", help="replace it if it exists")
    add("--inference-steps", type=int, help="denoising steps (default: the policy's own)")
    add("--tolerance", type=float, default=1e-3, help="from policy.predict, in normalised units (default: %(default)s)")
    add("--dataset-keys", action="store_true", help="take the dataset's own keys, and apply data.aliases in the graph")
    options = parser.parse_args(arguments)
    output = Path(options.output or DEFAULT_OUTPUTS[options.format]).expanduser()
    from diffpolicy.policy.io.storage import find_policy, read_spec

    origins = list(read_spec(find_policy(options.path)).origins)
    require(not origins, f"An export works in float32, which loses the motion of {origins}. Use `diffpolicy serve`.")
    (_to_onnx if options.format == "onnx" else _to_lerobot)(options, output)


def _to_lerobot(options: Namespace, output: Path) -> None:
    from diffpolicy.deploy.lerobot import export_for_lerobot

    spec = export_for_lerobot(options.path, output, options.inference_steps, options.overwrite)
    say(f"Wrote     {output}", style="bold")
    if not (spec.action_columns and spec.action_columns.names):
        log.warning("The policy does not know its joints' names, so a robot's are taken in the order that they come.")
    rate = f" --fps={spec.fps:g}" if spec.fps else ""
    say(f"With lerobot_policy_diffpolicy installed:\n  lerobot-rollout --policy.path={quote(str(output))}{rate} ...")


def _to_onnx(options: Namespace, output: Path) -> None:
    for module in ("onnx", "onnxruntime", "onnxscript"):
        import_extra(module, "onnx")
    from diffpolicy.deploy.export.interface import BATCH, metadata, output_name
    from diffpolicy.deploy.export.writing import export_policy

    arguments = options.inference_steps, options.tolerance, options.overwrite, options.dataset_keys
    policy, overrides, files, difference = export_policy(options.path, output, *arguments)
    if "sampler" in overrides:
        settings = {f"process.{name}": value for name, value in overrides.items()}
        log.warning(
            "This policy samples with DDPM, which draws fresh noise at every step, but the graph's actions depend on "
            "its inputs alone. It is exported with the DDIM sampler, and checked against that. To score it so:\n"
            f"  {command_line('eval', checkpoint=options.path, **settings)}"
        )
    for file in files:
        say(f"Wrote     {file} ({file.stat().st_size / 1e6:.1f} MB)", style="bold")
    for key, entry in json.loads(metadata(policy, options.dataset_keys)["inputs"]).items():
        say(f"Input     {key}  {entry['dtype']} ({', '.join(map(str, entry['shape']))})")
    say(f"Output    {output_name(policy)}  float32 ({BATCH}, {policy.n_action_steps}, {policy.spec.action_dim})")
    scale = policy.process.start_scale
    say(f"Noise     give {f'{scale:g} times standard normal noise' if scale else 'zeros'} to act as the policy does")
    say(f"Checked   ONNX Runtime matches policy.predict within {max(difference, MIN_REPORTED):.1e} normalised units")


def run_import(arguments: Sequence[str]) -> None:
    parser = new_parser("import")
    add = parser.add_argument
    add("path", help="the original's .ckpt; LeRobot's run, checkpoint or pretrained_model folder; or hf://owner/name")
    add("--output", type=Path, required=True, help="a new folder for the policy")
    add("--no-ema", action="store_true", help="take the live weights where there are averaged ones too")
    options = parser.parse_args(arguments)
    from diffpolicy.interop import import_policy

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
