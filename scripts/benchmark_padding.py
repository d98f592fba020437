"""Time `diffpolicy.core.pad` against `F.pad` on image-sized tensors, and print a Markdown table.

    python scripts/benchmark_padding.py
    python scripts/benchmark_padding.py --device cuda --rounds 51

The two take turns, so that a change in the machine's load falls on both. Each cell is a median over the
rounds, with the quartiles in brackets; the ratio is taken within each round.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from diffpolicy.core import PaddingMode, pad

WIDTH = 4
SECONDS_PER_SAMPLE = 0.005
MODES: tuple[PaddingMode, ...] = ("constant", "replicate", "reflect", "circular")


def make_inputs(device: torch.device) -> dict[str, Tensor]:
    batch = torch.rand(64, 3, 96, 96, device=device)
    return {
        "64x3x96x96 float32": batch,
        "64x3x96x96 uint8": (255 * batch).to(torch.uint8),
        "64x3x96x96 channels-last": batch.contiguous(memory_format=torch.channels_last),
        "1x3x480x640 float32": torch.rand(1, 3, 480, 640, device=device),
        "1x3x224x224 float32": torch.rand(1, 3, 224, 224, device=device),
        "1x3x96x96 float32": torch.rand(1, 3, 96, 96, device=device),
    }


def seconds_per_call(function: Callable[[], Tensor], calls: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / calls


def compare(x: Tensor, mode: PaddingMode, rounds: int) -> tuple[list[float], list[float]]:
    """Microseconds per call in each round: `F.pad`'s, then ours."""
    baseline = partial(F.pad, x, (WIDTH,) * 4, mode)
    ours = partial(pad, x, left=WIDTH, right=WIDTH, top=WIDTH, bottom=WIDTH, mode=mode)
    torch.testing.assert_close(ours(), baseline(), rtol=0, atol=0)  # also the warm-up
    calls = max(round(SECONDS_PER_SAMPLE / seconds_per_call(baseline, 5, x.device)), 1)

    times: dict[Callable[[], Tensor], list[float]] = {baseline: [], ours: []}
    for index in range(rounds):
        for function in (baseline, ours) if index % 2 else (ours, baseline):
            times[function].append(1e6 * seconds_per_call(function, calls, x.device))
    return times[baseline], times[ours]


def summarise(samples: list[float], digits: int) -> str:
    low, median, high = statistics.quantiles(samples, n=4)
    return f"{median:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=31)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")

    print(f"torch {torch.__version__} on {args.device}, {torch.get_num_threads()} thread(s), width {WIDTH}\n")
    print("| Input | Mode | `F.pad`, µs | `pad`, µs | Ratio |")
    print("| --- | --- | --- | --- | --- |")
    for name, x in make_inputs(args.device).items():
        for mode in MODES:
            baseline, ours = compare(x, mode, args.rounds)
            ratios = [our_time / their_time for our_time, their_time in zip(ours, baseline, strict=True)]
            cells = name, mode, summarise(baseline, 0), summarise(ours, 0), summarise(ratios, 2)
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
