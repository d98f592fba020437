"""`diffpolicy serve` in a process of its own, on loopback: what it adds to a request, and how it lasts."""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import diffpolicy
from benchmarks.soak import CLIENTS, soak
from benchmarks.timing import Bench, summarise
from diffpolicy_client import Client

SOAK_SECONDS = 120
SOAK_PAUSE = 0.1  # each client asks at about 10 Hz
MEMORY_READINGS = 6


def run(bench: Bench) -> None:
    for path in bench.policies:
        policy = diffpolicy.load(path, str(bench.device))
        spec = policy.spec
        history = {k: np.ones((policy.n_obs_steps, *m.shape), m.dtype) for k, m in spec.modalities.items()}
        batch = {key: values[None] for key, values in history.items()}
        with _server(path, bench) as (address, _), Client(address) as client:
            times = bench.race(
                {
                    "`predict`": lambda: policy.predict(batch, seed=0),  # noqa: B023 (called within this round)
                    "Through the server": lambda: client.infer(history),  # noqa: B023
                },
                bench.seconds,
            )
        times["Added"] = [served - local for local, served in zip(*times.values(), strict=True)]
        print(f"\n### A request from {', '.join(history)} ({len(times['Added'])} rounds)\n\n| | ms |\n| --- | --- |")
        for name, seconds in times.items():
            print(f"| {name} | {summarise([1e3 * s for s in seconds], '.2f')} |", flush=True)


def run_soak(bench: Bench) -> None:
    for path in bench.policies:
        policy = diffpolicy.load(path, str(bench.device))
        with _server(path, bench) as (address, process_id), ThreadPoolExecutor(1) as thread:
            end = time.monotonic() + SOAK_SECONDS
            rounds = iter(lambda: time.monotonic() < end, False)  # noqa: B023 (used up within this round)
            job, megabytes = thread.submit(soak, address, policy, rounds, SOAK_PAUSE), []
            for _ in range(MEMORY_READINGS):
                time.sleep(SOAK_SECONDS / MEMORY_READINGS)
                megabytes.append(int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process_id)])) / 1024)
            counts = {"wrong": 0, **job.result()}
        print(f"\n### {CLIENTS} clients for {SOAK_SECONDS} s, from {', '.join(policy.spec.obs_shapes)}\n")
        print("Requests:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        print("The server's resident MB, at even intervals:", ", ".join(f"{size:.1f}" for size in megabytes))


@contextmanager
def _server(path: Path, bench: Bench) -> Iterator[tuple[str, int]]:
    """Yields its address and process id."""
    main = "import sys; from diffpolicy.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", main, "serve", str(path), "--port", "0", "--device", str(bench.device)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            address = next(line.split()[1] for line in process.stdout if line.startswith("Serving"))
            threading.Thread(target=process.stdout.read, daemon=True).start()  # a full pipe would stall it
            yield address, process.pid
        finally:
            process.terminate()
