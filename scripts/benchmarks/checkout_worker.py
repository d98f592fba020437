"""Runs in any checkout of diffpolicy, through its public API, and does some work for each line that it reads."""

import sys
import time

import numpy as np

import diffpolicy


def main(run_dir: str, work: str, calls: str) -> None:
    policy, random = diffpolicy.load(run_dir, "cpu"), np.random.default_rng(0)
    leading, agent = (1, policy.n_obs_steps) if work == "predict" else (), policy.agent(seed=0)

    def observation() -> dict[str, np.ndarray]:
        return {
            key: random.integers(256, size=(*leading, *shape), dtype=np.uint8 if key in policy.spec.cameras else int)
            for key, shape in policy.spec.obs_shapes.items()
        }

    observations = [observation() for _ in range(int(calls))]
    for _ in sys.stdin:
        started = time.perf_counter()
        actions = [policy.predict(each, seed=0) if work == "predict" else agent.act(each) for each in observations]
        print((time.perf_counter() - started) / len(observations), *np.ravel(actions), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
