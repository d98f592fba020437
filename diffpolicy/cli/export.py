"""`diffpolicy export`"""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from diffpolicy.cli.help import command_line
from diffpolicy.utils.console import say, warn
from diffpolicy.utils.errors import import_extra, require

if TYPE_CHECKING:
    from diffpolicy.policy import Policy

OLDEST_TORCH = "2.13"  # that exports are tested with; 2.6 fails
MIN_REPORTED = 1e-6  # the check does not count the actions' own rounding


def run(arguments: Sequence[str]) -> None:
    options = _parser().parse_args(arguments)
    output = options.output.expanduser()
    require(options.tolerance > 0, "--tolerance must be above 0.")
    require(not output.is_dir(), f"{output} is a folder. Name a file, as in --output {output / 'policy.onnx'}.")
    _require_free(output, options)
    for module in ("onnx", "onnxruntime", "onnxscript"):
        import_extra(module, "onnx")
    import torch

    from diffpolicy.deploy.export.writing import export_policy, needs_weights_file, weights_file

    policy = _deterministic_policy(options)
    files = [output, weights_file(output)] if needs_weights_file(policy) else [output]
    _require_free(files[-1], options)
    try:
        difference = max(export_policy(policy, output, options.tolerance), MIN_REPORTED)
    except RuntimeError:
        require(
            torch.__version__ >= OLDEST_TORCH,
            f"torch {torch.__version__} could not export this policy. Run: pip install 'torch>={OLDEST_TORCH}'",
        )
        raise
    for file in files:
        say(f"Wrote     {file} ({file.stat().st_size / 1e6:.1f} MB)", style="bold")
    _describe(policy)
    say(f"Checked   ONNX Runtime matches policy.predict within {difference:.1e} normalised units")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        "diffpolicy export",
        description="Write a policy as one ONNX graph, from raw observations and noise to actions, and check it.",
    )
    parser.add_argument("path", help="a run folder, a checkpoint, a policy folder or hf://owner/name")
    parser.add_argument("--output", type=Path, default=Path("policy.onnx"), help="the file (default: %(default)s)")
    parser.add_argument("--overwrite", action="store_true", help="replace that file if it exists")
    parser.add_argument("--inference-steps", type=int, help="denoising steps (default: the policy's own)")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-3,
        help="the largest difference from policy.predict to accept, in normalised units (default: %(default)s)",
    )
    return parser


def _require_free(path: Path, options: Namespace) -> None:
    require(options.overwrite or not path.exists(), f"{path} already exists. Choose another --output, or --overwrite.")


def _deterministic_policy(options: Namespace) -> Policy:
    from diffpolicy.policy.io.storage import find_policy, load_policy, read_spec

    folder = find_policy(options.path)
    saved = read_spec(folder).process
    changes = {} if options.inference_steps is None else {"inference_steps": options.inference_steps}
    if saved.get("sampler") == "ddpm" and saved["noise_scale"]:
        changes["sampler"] = "ddim"
        overrides = {f"process.{name}": value for name, value in changes.items()}
        warn(
            "This policy samples with DDPM, which draws fresh noise at every step, but the graph's actions depend on "
            "its inputs alone. It is exported with the DDIM sampler, and checked against that. To score it so:\n"
            f"  {command_line('eval', checkpoint=options.path, **overrides)}"
        )
    return load_policy(folder, "cpu", process=changes)


def _describe(policy: Policy) -> None:
    from diffpolicy.deploy.export.interface import BATCH, metadata, output_name

    for key, entry in json.loads(metadata(policy)["inputs"]).items():
        say(f"Input     {key}  {entry['dtype']} ({', '.join(map(str, entry['shape']))})")
    say(f"Output    {output_name(policy)}  float32 ({BATCH}, {policy.n_action_steps}, {policy.spec.action_dim})")
    scale = policy.process.noise_scale
    say(f"Noise     give {f'{scale:g} times standard normal noise' if scale else 'zeros'} to act as the policy does")
