"""The things timed: diffpolicy as the command line would build it, and LeRobot in its own process."""

import io
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import arm
from benchmarks.timing import Bench, Contenders
from diffpolicy.config.compose import Overrides
from diffpolicy.policy import Policy
from diffpolicy.policy.io.storage import write_tensors
from diffpolicy.training.build import build_trainer
from diffpolicy.training.distributed import Distributed
from diffpolicy.training.run_config import config_for, new_config
from diffpolicy.training.trainer import Trainer

PAPER = ("recipe=paper", "task=pusht_keypoints")


def new_trainer(bench: Bench, *overrides: str) -> Trainer:
    line = Overrides.parse(["data.demos=20", "train.precision=fp32", f"device={bench.device}", *overrides])
    with redirect_stdout(io.StringIO()):
        return build_trainer(new_config(line), Distributed())[0]


def arm_trainer(bench: Bench, recipe: str, compiles: bool | str = "auto") -> Trainer:
    """The default recipe, from state or from two cameras."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as cache, redirect_stdout(io.StringIO()):
        settings = {
            "data.fps": arm.FPS,
            "data.cache_dir": cache,
            "train.compile": compiles,
            "device": str(bench.device),
        }
        config = config_for(Overrides.from_dict(settings | {"task": "auto"}), None, resumes=False, has_arrays=True)
        return build_trainer(config, Distributed(), arm.recording(arm.RECIPES[recipe]))[0]


@contextmanager
def lerobot(bench: Bench, work: str, policy: Policy, batch_size: int) -> Iterator[Contenders]:
    """LeRobot doing `work` with a copy of the policy's UNet; no contender if its Python was not given."""
    if bench.lerobot is None:
        yield {}
        return
    with TemporaryDirectory() as folder:
        write_tensors(Path(folder, "unet"), policy.denoiser.state_dict())
        job = policy.spec.denoiser | {
            "work": work,
            "weights": f"{folder}/unet",
            "cond_dim": policy.encoder.output_dim,
            "steps": policy.process.inference_steps,
            "batch_size": batch_size,
            "threads": torch.get_num_threads(),
            "device": str(bench.device),
        }
        command = [str(bench.lerobot), str(Path(__file__).with_name("lerobot_worker.py")), json.dumps(job)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

            def turn() -> None:
                assert worker.stdin and worker.stdout
                print(file=worker.stdin, flush=True)
                if "done\n" not in worker.stdout:
                    raise RuntimeError("LeRobot's process ended; its error is above.")

            yield {"LeRobot": turn}
