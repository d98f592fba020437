"""`diffpolicy export`"""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from diffpolicy.utils.commands import command_line
from diffpolicy.utils.console import say, warn
from diffpolicy.utils.errors import import_extra

MIN_REPORTED = 1e-6  # the check does not count the actions' own rounding


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(
        "diffpolicy export",
        description="Write a policy as one ONNX graph, from raw observations and noise to actions, and check it.",
    )
    add = parser.add_argument
    add("path", help="a run folder, a checkpoint, a policy folder or hf://owner/name")
    add("--output", type=Path, default=Path("policy.onnx"), help="the file (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace that file if it exists")
    add("--inference-steps", type=int, help="denoising steps (default: the policy's own)")
    add("--tolerance", type=float, default=1e-3, help="from policy.predict, in normalised units (default: %(default)s)")
    add("--dataset-keys", action="store_true", help="take the dataset's own keys, and apply data.aliases in the graph")
    options = parser.parse_args(arguments)

    for module in ("onnx", "onnxruntime", "onnxscript"):
        import_extra(module, "onnx")
    from diffpolicy.deploy.export.interface import BATCH, metadata, output_name
    from diffpolicy.deploy.export.writing import export_policy

    policy, overrides, files, difference = export_policy(
        options.path,
        options.output.expanduser(),
        options.inference_steps,
        options.tolerance,
        options.overwrite,
        options.dataset_keys,
    )
    if "sampler" in overrides:
        settings = {f"process.{name}": value for name, value in overrides.items()}
        warn(
            "This policy samples with DDPM, which draws fresh noise at every step, but the graph's actions depend on "
            "its inputs alone. It is exported with the DDIM sampler, and checked against that. To score it so:\n"
            f"  {command_line('eval', checkpoint=options.path, **settings)}"
        )
    for file in files:
        say(f"Wrote     {file} ({file.stat().st_size / 1e6:.1f} MB)", style="bold")
    for key, entry in json.loads(metadata(policy, options.dataset_keys)["inputs"]).items():
        say(f"Input     {key}  {entry['dtype']} ({', '.join(map(str, entry['shape']))})")
    say(f"Output    {output_name(policy)}  float32 ({BATCH}, {policy.n_action_steps}, {policy.spec.action_dim})")
    scale = policy.process.noise_scale
    say(f"Noise     give {f'{scale:g} times standard normal noise' if scale else 'zeros'} to act as the policy does")
    say(f"Checked   ONNX Runtime matches policy.predict within {max(difference, MIN_REPORTED):.1e} normalised units")
