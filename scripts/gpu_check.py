"""Run the CUDA tests, train two policies, time them beside PyTorch's own, and write a report to paste into a bug.

    scripts/gpu_check                  # at most ten minutes
    scripts/gpu_check device=cuda:1

Other settings: steps (of each training), seconds (of each timing), compile (true or false) and report (a path).
"""

import platform
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt

from diffpolicy.cli.output import say
from diffpolicy.config.design import Settings
from diffpolicy.registry import validate
from diffpolicy.utils.device import choose_device
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import write_text

ROOT = Path(__file__).resolve().parents[1]
SHOWN_LINES = 40


class Options(Settings):
    device: str = "cuda"
    steps: PositiveInt = 300
    seconds: PositiveFloat = 3
    compile: bool = True
    report: Path = Path("outputs/gpu_check.md")


class Check(NamedTuple):
    title: str
    arguments: list[str]
    limit_seconds: int


def checks(options: Options, device: torch.device, folder: str) -> list[Check]:
    def training(task: str) -> list[str]:
        short = [f"train.steps={options.steps}", "data.demos=8", "env.max_steps=40"]
        rollouts = ["eval.episodes=4", "eval.every=0", "eval.videos=0"]
        places = [f"device={device}", f"run_dir={folder}/{task}"]
        return [str(ROOT / "train.py"), f"task={task}", *short, *rollouts, *places]

    timing = ["default_chunk", "default_step", f"--device={device}", f"--seconds={options.seconds}"]
    return [
        *[Check("CUDA tests", ["-m", "pytest", "-q", "-k", "cuda", str(ROOT / "tests")], 170)]
        * (device.type == "cuda"),
        Check("Training from state", training("pusht_state"), 70),
        Check("Training from a camera", training("pusht_image"), 130),
        Check("Speed", [str(ROOT / "scripts/benchmark.py"), *timing, *["--no-compile"] * (not options.compile)], 210),
    ]


def run(check: Check) -> tuple[str, str]:
    """Its verdict, and the end of what it printed."""
    started, command = time.monotonic(), [sys.executable, "-u", *check.arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = process.communicate(timeout=check.limit_seconds)[0]
            verdict = "FAILED" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            process.kill()
            output, verdict = process.communicate()[0], "FAILED to finish"
    lines = output.partition("What to try next")[0].strip().splitlines()
    warnings = [line for line in lines[:-SHOWN_LINES] if re.match("Warning|Policy ", line)]
    return f"{verdict} in {time.monotonic() - started:.0f} s", "\n".join([*warnings, *lines[-SHOWN_LINES:]])


def machine(device: torch.device) -> str:
    facts = [platform.platform(), f"Python {platform.python_version()}", f"torch {torch.__version__}", str(device)]
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts += [card.name, f"capability {card.major}.{card.minor}", f"{card.total_memory / 2**30:.0f} GiB"]
    return ", ".join(facts)


def main(arguments: Sequence[str]) -> int:
    if {"--help", "-h"} & set(arguments):
        print(__doc__)
        return 0
    options = validate(Options, dict(argument.partition("=")[::2] for argument in arguments))
    device, verdicts = choose_device(options.device), []
    report = f"# diffpolicy's GPU check\n\n{machine(device)}\n"
    with TemporaryDirectory() as folder:
        for check in checks(options, device, folder):
            say(f"{check.title}, for up to {check.limit_seconds} s")
            verdict, output = run(check)
            say(f"  {verdict}")
            verdicts.append(verdict)
            report += f"\n## {check.title}: {verdict}\n\n```\n{output}\n```\n"
            write_text(options.report, report.replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/"))
    say(f"Report    {options.report}")
    return any(verdict.startswith("FAILED") for verdict in verdicts)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except UserError as error:
        sys.exit(str(error))
