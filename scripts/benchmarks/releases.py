"""This checkout beside an earlier one, each in processes of its own, on the CPU."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import arm
from benchmarks.subjects import PAPER
from benchmarks.timing import MIN_ROUNDS, Bench, print_table
from diffpolicy.data.io.zarr_source import write_replay_buffer
from diffpolicy.training.metrics import read_metrics

ROOT = Path(__file__).resolve().parents[2]
WARM_STEPS, TIMED_STEPS = 20, 60
BRIEF = ("data.demos=20", "eval.episodes=0", "data.val_fraction=0", "device=cpu")
FIRST_ACTION = "import diffpolicy, sys; diffpolicy.load(sys.argv[1], 'cpu').agent().act({'state': [99] * 5})"


def run_steps(bench: Bench) -> None:
    def seconds_per_step(checkout: Path, task: str) -> float:
        length = f"train.steps={WARM_STEPS + TIMED_STEPS}", f"train.log_every={WARM_STEPS}", "train.precision=fp32"
        with _trained(checkout, f"task={task}", *length) as run_dir:
            seconds = {record["step"]: record["seconds"] for record in read_metrics(run_dir)}
        return (seconds[WARM_STEPS + TIMED_STEPS] - seconds[WARM_STEPS]) / TIMED_STEPS

    for task in ("pusht_state", "pusht_image"):
        turns = {name: partial(seconds_per_step, checkout, task) for name, checkout in _checkouts(bench).items()}
        race(bench, f"A training step of task={task}", turns)


def run_act(bench: Bench) -> None:
    with TemporaryDirectory() as folder:
        episodes = (
            {key: values.repeat(5, 1).repeat(5, 2) if key in arm.CAMERAS else values for key, values in episode.items()}
            for episode in arm.recording(arm.RECIPES["camera"])[:4]
        )
        write_replay_buffer(path := Path(folder, "arm.zarr"), episodes, {"fps": arm.FPS})
        settings = "task=auto", f"data.path={path}", f"data.cache_dir={folder}/cache", "data.demos=null"
        title = "An act that plans, with two 480 x 640 cameras"
        _race_workers(bench, title, "act", (*settings, "policy.n_action_steps=1", "train.steps=1"))


def run_predict(bench: Bench) -> None:
    _race_workers(bench, "A chunk of the default state policy", "predict", ("train.steps=1",))


def run_start(bench: Bench) -> None:
    def seconds(checkout: Path, *arguments: str) -> float:
        started = time.perf_counter()
        result = subprocess.run(
            [sys.executable, *arguments], cwd=checkout, env=_variables(checkout), capture_output=True
        )
        assert b"Traceback" not in result.stderr, result.stderr.decode()
        return time.perf_counter() - started

    checkouts = _checkouts(bench)
    with _trained(next(iter(checkouts.values())), "train.steps=1") as run_dir:
        commands = {
            "first action": ("-c", FIRST_ACTION, str(run_dir)),
            "--help": ("train.py", "--help"),
            "a misspelt setting": ("train.py", "train.stpes=1"),
        }
        turns = {"import torch": partial(seconds, ROOT, "-c", "import torch")}
        for title, command in commands.items():
            turns |= {f"{name}: {title}": partial(seconds, path, *command) for name, path in checkouts.items()}
        race(bench, "From a new process", turns)


def run_weight_bits(bench: Bench) -> None:
    """How far 16-bit weights move a briefly trained paper-size UNet's actions."""
    short = "train.steps=20", "train.batch_size=8", "optimizer.warmup_steps=0", "process.inference_steps=10"
    with _trained(ROOT, *PAPER, *short, "process.sampler=ddim") as run_dir:
        actions = []
        for bits in (32, 16):
            with worker(ROOT, run_dir, "predict", calls=20, bits=bits) as turn:
                actions.append(turn()[1:])
    share = np.abs(np.diff(actions, axis=0)).max() / np.ptp(actions[0])
    print(f"\n16-bit weights move actions by at most {share:.4%} of their range")


@contextmanager
def worker(checkout: Path, run_dir: Path, work: str, calls: int, bits: int = 32) -> Iterator[Callable[[], list[float]]]:
    """Yields a turn, which gives the seconds that a call took, and then the actions."""
    command = [sys.executable, str(Path(__file__).with_name("checkout_worker.py")), str(run_dir), work, str(calls)]
    variables = _variables(checkout) | {"DIFFPOLICY_WEIGHT_BITS": str(bits)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables) as process:

        def turn() -> list[float]:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            return [float(number) for number in process.stdout.readline().split()]

        yield turn


def _race_workers(bench: Bench, title: str, work: str, settings: tuple[str, ...]) -> None:
    """Each runs a policy that its own checkout trained."""

    def seconds(turn: Callable[[], list[float]]) -> float:
        time.sleep(0.03)  # for the other's idle threads to stop spinning
        return turn()[0]

    with ExitStack() as held:
        turns = {}
        for name, checkout in _checkouts(bench).items():
            run_dir = held.enter_context(_trained(checkout, *settings))
            turns[name] = partial(seconds, held.enter_context(worker(checkout, run_dir, work, calls=20)))
        if work == "act":
            export = "export", str(run_dir), "--output", str(run_dir / "policy.onnx")
            subprocess.run([Path(sys.executable).with_name("diffpolicy"), *export], env=_variables(ROOT), check=True)
            exported = held.enter_context(worker(ROOT, run_dir, "onnx", calls=20))
            turns["ONNX Runtime, our export alone"] = partial(seconds, exported)
        race(bench, title, turns)


def race(bench: Bench, title: str, turns: Mapping[str, Callable[[], float]]) -> None:
    times: dict[str, list[float]] = {name: [] for name in turns}
    order, deadline = list(turns), time.perf_counter() + bench.seconds
    while len(times[order[0]]) < MIN_ROUNDS or time.perf_counter() < deadline:
        for name in order:
            times[name].append(turns[name]())
        order.reverse()
    print_table(title, times)


def _checkouts(bench: Bench) -> dict[str, Path]:
    return ({"Baseline": bench.baseline} if bench.baseline else {}) | {"diffpolicy": ROOT}


@contextmanager
def _trained(checkout: Path, *settings: str) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        command = [sys.executable, str(checkout / "train.py"), *BRIEF, *settings, f"run_dir={folder}/run"]
        subprocess.run(command, env=_variables(checkout), check=True, stdout=subprocess.DEVNULL)
        yield Path(folder, "run")


def _variables(checkout: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "client")])}
