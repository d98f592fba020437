"""The causal video encoder: one streamed frame against encoding the whole history again."""

from collections.abc import Callable

import torch

from benchmarks.subjects import new_trainer
from benchmarks.timing import Bench
from diffpolicy.models.encoders.camera import pixel_values


def run(bench: Bench) -> None:
    bench.report(
        "One step of the causal video encoder, 96 x 96",
        {
            "16 frames, encoded again": _step(bench, 16, streamed=False),
            "16 frames, streamed": _step(bench, 16, streamed=True),
            "2 frames, streamed": _step(bench, 2, streamed=True),
        },
    )


def _step(bench: Bench, history: int, streamed: bool) -> Callable[[], None]:
    options = ["encoder=causal_video", f"policy.n_obs_steps={history}", "policy.horizon=24"]
    encoder = new_trainer(bench, "task=pusht_image", *options).ema.policy.encoder.by_key["image"]
    frames = torch.randint(256, (1, history, 3, 96, 96), dtype=torch.uint8, device=bench.device)
    state = None

    @torch.inference_mode()
    def step() -> None:
        nonlocal state
        if streamed:
            _, state = encoder.stream(pixel_values(frames[:, -1:]), state)
        else:
            encoder(pixel_values(frames))

    return step
