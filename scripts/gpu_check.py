"""Train the default recipes on this machine's GPU, compare and time them, and write a report to paste into a bug.

    scripts/gpu_check                  # at most eight minutes, with no network
    scripts/gpu_check device=cuda:1

It needs torch, cloudpickle, diffusers, hydra-core, matplotlib, pydantic, rich and zarr. PYTHON names the Python.
Other settings: stop_at (a step; on a CPU, 200), seconds (of each timing) and report (a path).
"""

import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

import diffpolicy
from benchmarks import arm
from benchmarks.timing import Bench
from diffpolicy.cli.output import say
from diffpolicy.config.design import Settings
from diffpolicy.policy import Policy
from diffpolicy.registry import validate
from diffpolicy.training.metrics import read_metrics
from diffpolicy.utils.device import choose_device
from diffpolicy.utils.files import write_text

ROOT = Path(__file__).resolve().parents[1]
SHOWN_LINES, CPU_STEPS, COMPARED_STEPS = 40, 200, 6
TOLERANCE = 0.02  # a GPU's convolutions round to 10 bits
SECONDS_IN_ALL, SECONDS_A_CHECK = 465, 180  # on CUDA; other devices get four times as long
TEST_PACKAGES = ("pytest", "hypothesis", "pymunk", "h5py")


class Options(Settings):
    device: str = "cuda"
    stop_at: PositiveInt | None = None
    seconds: PositiveFloat = 2
    report: Path = Path("outputs/gpu_check.md")


class Check(NamedTuple):
    title: str
    work: Callable[[], object]
    lacks: str = ""
    """Why it cannot run here."""


def train(recipe: str, run_dir: Path, device: str, settings: dict[str, Any]) -> Policy:
    places = {"data.fps": arm.FPS, "data.cache_dir": str(run_dir.parent / "cache"), "device": device}
    return diffpolicy.train(arm.recording(arm.RECIPES[recipe]), places | settings, run_dir)


def learns(recipe: str, folder: Path, device: str, stop_at: int | None) -> None:
    train(recipe, folder / recipe, device, {"train.stop_at": stop_at, "train.log_every": 10})
    first, *_, last = read_metrics(folder / recipe)
    print(f"Loss {first['loss']:.3g} at first, and {last['loss']:.3g} at step {last['step']}, in {last['seconds']} s")
    assert last["loss"] < first["loss"], "The loss did not fall."
    assert stop_at or last["action_error"] < last["hold_still_error"], "Holding still predicts the actions better."


def agrees_with_the_cpu(folder: Path, device: str) -> None:
    for recipe, keys in arm.RECIPES.items():
        runs = {each: folder / f"{recipe}_{number}" for number, each in enumerate((device, "cpu"))}
        for each, run_dir in runs.items():
            train(recipe, run_dir, each, {"train.stop_at": COMPARED_STEPS, "train.log_every": 1})
        ours, expected = ([record["loss"] for record in read_metrics(run_dir)] for run_dir in runs.values())
        np.testing.assert_allclose(ours, expected, rtol=TOLERANCE, err_msg=f"The {recipe} recipe's losses differ.")
        episode, policies = arm.recording(keys)[0], [diffpolicy.load(folder / recipe, each) for each in runs]
        obs = {key: episode[key][None, : policies[0].n_obs_steps] for key in keys}
        plan, on_the_cpu = (policy.predict(obs, seed=0) for policy in policies)
        np.testing.assert_allclose(plan, on_the_cpu, atol=TOLERANCE, err_msg=f"The {recipe} policy's plans differ.")


def resumes_exactly(folder: Path, device: str) -> None:
    whole = train("camera", folder / "whole", device, {"train.stop_at": COMPARED_STEPS})
    train("camera", parted := folder / "parted", device, {"train.stop_at": COMPARED_STEPS // 2})
    resumed = train("camera", parted, device, {"train.stop_at": COMPARED_STEPS, "resume": str(parted)})
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def times_steps(bench: Bench) -> None:
    from benchmarks import training  # the baselines take long to import, and each check's process would

    training.run_default_step(bench)


def times_a_chunk(bench: Bench) -> None:
    from benchmarks import chunk

    chunk.run_default(bench)


def passes_its_tests() -> None:
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "cuda", str(ROOT / "tests/gpu")], check=True)


def checks(options: Options, device: torch.device, folder: Path) -> list[Check]:
    name, is_cpu = str(device), device.type == "cpu"
    stop_at, no_gpu = options.stop_at or (CPU_STEPS if is_cpu else None), "it needs a GPU" * is_cpu
    no_cuda = "it needs a CUDA GPU" * (device.type != "cuda")
    missing = ", ".join(each for each in TEST_PACKAGES if not find_spec(each))
    eager, compiled = (Bench(device, options.seconds, compiles, None, [], None) for compiles in (False, not no_cuda))
    return [
        Check("Training from state", partial(learns, "state", folder, name, stop_at)),
        Check("Training from two cameras", partial(learns, "camera", folder, name, stop_at)),
        Check("The same results as on the CPU", partial(agrees_with_the_cpu, folder, name), no_gpu),
        Check("Stopping and resuming", partial(resumes_exactly, folder, name)),
        Check("The speed of a step", partial(times_steps, eager)),
        Check("The speed of a chunk", partial(times_a_chunk, compiled)),
        Check("The CUDA tests", passes_its_tests, no_cuda or (missing and f"they need {missing}")),
    ]


def run(check: Check, log: Path, seconds: float) -> tuple[str, str]:
    """Its verdict, and the end of what it printed. Each gets its own process, which a CUDA error ruins."""
    if check.lacks or seconds <= 0:
        return f"not run, since {check.lacks or 'the time was up'}", ""
    log.write_text("")
    started, process = time.monotonic(), get_context("spawn").Process(target=_logged, args=(check.work, log))
    process.start()
    process.join(seconds)
    verdict = "FAILED to finish" if process.is_alive() else "FAILED" if process.exitcode else "passed"
    process.kill()
    lines = log.read_text(errors="replace").strip().splitlines()
    warnings = [line for line in lines[:-SHOWN_LINES] if line.startswith(("Warning", "Policy "))]
    return f"{verdict} in {time.monotonic() - started:.0f} s", "\n".join([*warnings, *lines[-SHOWN_LINES:]])


def _logged(work: Callable[[], object], log: Path) -> None:
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    try:
        work()
    except Exception:
        sys.exit(traceback.format_exc(limit=-8))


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
    patience = 1 if device.type == "cuda" else 4
    deadline = time.monotonic() + patience * SECONDS_IN_ALL
    with TemporaryDirectory() as folder:
        for check in checks(options, device, Path(folder)):
            say(check.title)
            seconds = min(patience * SECONDS_A_CHECK, deadline - time.monotonic())
            verdict, output = run(check, Path(folder, "log"), seconds)
            say(f"  {verdict}")
            verdicts.append(verdict)
            report += f"\n## {check.title}: {verdict}\n" + f"\n```\n{output}\n```\n" * bool(output)
            write_text(options.report, report.replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/"))
    say(f"Report    {options.report}")
    return any(verdict.startswith("FAILED") for verdict in verdicts)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except diffpolicy.UserError as error:
        sys.exit(str(error))
