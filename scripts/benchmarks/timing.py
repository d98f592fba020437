"""Interleaved timing, and the machine's limits to hold it against."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

Contenders = dict[str, Callable[[], object]]
MIN_ROUNDS = 3
CUDA_WARM_UPS = 4  # the first calls load kernels and fill the allocator
SECONDS_PER_TURN = 0.005
CUDA_CALLS = 10  # a turn ends with a wait for the GPU, which calls in a row, as in training, do not have


@dataclass
class Bench:
    device: torch.device
    seconds: float
    compile: bool
    lerobot: Path | None
    policies: Sequence[Path]
    baseline: Path | None
    recording: Path | None = None

    def time(self, work: Callable[[], object], calls: int = 1) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            work()
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return (time.perf_counter() - started) / calls

    def race(self, contenders: Contenders, seconds: float, pause: float = 0) -> dict[str, list[float]]:
        """Seconds per call in each round, after a call to warm up."""
        for work in [*contenders.values()] * CUDA_WARM_UPS * (self.device.type == "cuda"):
            work()
        calls = max(1, round(SECONDS_PER_TURN / min(self.time(work) for work in contenders.values())))
        calls = max(calls, CUDA_CALLS) if self.device.type == "cuda" and not pause else calls
        times: dict[str, list[float]] = {name: [] for name in contenders}
        order, deadline = list(contenders), time.perf_counter() + seconds
        while len(times[order[0]]) < MIN_ROUNDS or time.perf_counter() < deadline:
            for name in order:
                time.sleep(pause)
                times[name].append(self.time(contenders[name], calls))
            order.reverse()
        return times

    def report(
        self, title: str, contenders: Contenders, flops: float = 0, read_bytes: float = 0, pause: float = 0
    ) -> None:
        """The first contender is the baseline. `flops` and `read_bytes` are what its work takes."""
        print_table(title, self.race(contenders, self.seconds, pause))
        print()
        if flops:
            limit = 1e3 * flops / self.flop_rate
            print(f"{flops / 1e9:.3g} GFLOP at this machine's {self.flop_rate / 1e9:.0f} GFLOP/s: {limit:.4g} ms")
        if read_bytes:
            limit = 1e3 * read_bytes / self.read_rate
            print(f"{read_bytes / 1e6:.0f} MB at this machine's {self.read_rate / 1e9:.1f} GB/s: {limit:.4g} ms")

    @cached_property
    def flop_rate(self) -> float:
        matrix = torch.randn(2048, 2048, device=self.device)
        return 2 * 2048**3 / min(self.time(lambda: matrix @ matrix) for _ in range(5))

    @cached_property
    def read_rate(self) -> float:
        values = torch.ones(1 << 26, device=self.device)
        return values.nbytes / min(self.time(values.sum) for _ in range(9))


def count_flops(work: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def print_table(title: str, times: Mapping[str, Sequence[float]]) -> None:
    baseline = next(iter(times.values()))
    print(f"\n### {title} ({len(baseline)} rounds)\n\n| | ms | Speed-up |\n| --- | --- | --- |")
    for name, seconds in times.items():
        print(
            f"| {name} | {summarise([1e3 * s for s in seconds], ',.2f')} | {summarise_ratios(baseline, seconds)} |",
            flush=True,
        )


def summarise_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    return summarise([a / b for a, b in zip(numerators, denominators, strict=True)], ".2f")


def summarise(samples: Sequence[float], style: str) -> str:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return f"{median:{style}} [{low:{style}}, {high:{style}}]"
