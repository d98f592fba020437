"""Runs in any checkout of diffpolicy, through its public API, and does some work for each line that it reads."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import diffpolicy


def main(run_dir: str, work: str, calls: str) -> None:
    policy, random = diffpolicy.load(run_dir, "cpu"), np.random.default_rng(0)
    leading = () if work == "act" else (1, policy.n_obs_steps)
    ours: dict[str, Callable[..., Any]] = {"act": policy.agent(seed=0).act, "predict": partial(policy.predict, seed=0)}
    call = ours.get(work) or _exported(run_dir)

    def observation() -> dict[str, np.ndarray]:
        return {
            key: random.integers(256, size=(*leading, *shape)).astype(np.uint8 if key in policy.spec.cameras else "f4")
            for key, shape in policy.spec.obs_shapes.items()
        }

    observations = [observation() for _ in range(int(calls))]
    for _ in sys.stdin:
        started = time.perf_counter()
        actions = [call(each) for each in observations]
        print((time.perf_counter() - started) / len(observations), *np.ravel(actions), flush=True)


def _exported(run_dir: str) -> Callable[[dict[str, np.ndarray]], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(f"{run_dir}/policy.onnx", options)
    (shape,) = [each.shape for each in session.get_inputs() if each.name == "noise"]
    noise = np.zeros((1, *shape[1:]), np.float32)
    return lambda observation: session.run(None, observation | {"noise": noise})[0]


if __name__ == "__main__":
    main(*sys.argv[1:])
