"""`diffpolicy.core.pad` against `F.pad` on image-sized tensors."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import Bench, summarise, summarise_ratios
from diffpolicy.core import PaddingMode, pad

WIDTH = 4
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


def run(bench: Bench) -> None:
    inputs = make_inputs(bench.device)
    print(f"\n### Padding by {WIDTH}: the time of `pad` over that of `F.pad`\n")
    print(f"| Input | {' | '.join(MODES)} | `F.pad` constant, µs |\n|{' --- |' * (len(MODES) + 2)}")
    for name, x in inputs.items():
        races = []
        for mode in MODES:
            baseline = partial(F.pad, x, (WIDTH,) * 4, mode)
            ours = partial(pad, x, left=WIDTH, right=WIDTH, top=WIDTH, bottom=WIDTH, mode=mode)
            torch.testing.assert_close(ours(), baseline(), rtol=0, atol=0)
            races.append(bench.race({"torch": baseline, "ours": ours}, bench.seconds / len(inputs) / len(MODES)))
        ratios = " | ".join(summarise_ratios(race["ours"], race["torch"]) for race in races)
        print(f"| {name} | {ratios} | {summarise([1e6 * seconds for seconds in races[0]['torch']], '.0f')} |")
