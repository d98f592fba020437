"""The time from an observation to a chunk of actions: DDIM at batch 1."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from diffusers import DDIMScheduler
from torch import Tensor

from benchmarks.plain_unet import PlainUnet, plain_twin
from benchmarks.releases import ROOT, worker
from benchmarks.subjects import PAPER, arm_trainer, lerobot, new_trainer
from benchmarks.timing import Bench, Contenders, count_flops
from diffpolicy.policy import Policy
from diffpolicy.policy.io.storage import save_policy

SETTLING_SECONDS = 0.03  # idle worker threads spin for a while, which would slow another library's turn


def run(bench: Bench) -> None:
    policy = new_trainer(bench, *PAPER, "process.sampler=ddim", "process.inference_steps=10").ema.policy
    _run(bench, "paper-size UNet", policy, with_16_bits=bench.device.type == "cpu")


def run_default(bench: Bench) -> None:
    _run(bench, "default UNet", arm_trainer(bench, "state").ema.policy)


def _run(bench: Bench, title: str, policy: Policy, with_16_bits: bool = False) -> None:
    steps, history = policy.process.inference_steps, policy.n_obs_steps
    plain = plain_twin(policy).eval().requires_grad_(False)
    obs = {
        key: np.random.default_rng(0).uniform(-1, 1, (1, history, *shape)) for key, shape in policy.spec.vectors.items()
    }
    noise = torch.randn(1, policy.horizon, policy.sample_dim, device=bench.device)
    cond = torch.randn(1, policy.encoder.output_dim, device=bench.device)
    scheduler = DDIMScheduler(
        100,
        beta_schedule="squaredcos_cap_v2",
        prediction_type=policy.spec.process["prediction_type"],
        timestep_spacing="trailing",
    )
    scheduler.set_timesteps(steps, bench.device)

    @torch.inference_mode()
    def loop(unet: Callable[..., Tensor]) -> Tensor:
        """Baselines run the sampling loop alone; `predict` also checks, transforms and encodes."""
        x = noise
        for timestep in scheduler.timesteps:
            x = scheduler.step(unet(x, timestep, cond), timestep, x).prev_sample
        return x.cpu()

    @torch.inference_mode()
    def passes() -> Tensor:
        return [plain(noise, timestep, cond) for timestep in scheduler.timesteps][-1].cpu()

    example = noise, scheduler.timesteps[0], cond
    torch.testing.assert_close(policy.denoiser(*example), plain(*example), rtol=0, atol=1e-4 if noise.is_cpu else 1e-2)
    contenders: Contenders = {"Eager PyTorch, the passes alone": passes, "Eager PyTorch": partial(loop, plain)}
    if bench.compile:
        contenders["torch.compile"] = partial(loop, torch.compile(plain, dynamic=False))
        (compiled := deepcopy(policy)).compile()
        contenders["diffpolicy, compiled"] = partial(compiled.predict, obs, seed=0)
        np.testing.assert_allclose(compiled.predict(obs, seed=0), policy.predict(obs, seed=0), rtol=0.01, atol=0.01)
    if not noise.is_cpu:
        contenders["diffpolicy, on the CPU"] = partial(deepcopy(policy).cpu().predict, obs, seed=0)
    if noise.is_cpu and find_spec("onnxruntime"):
        contenders["ONNX Runtime"] = partial(loop, _in_onnx_runtime(plain, example))
    in_16_bits = _with_16_bits(policy) if with_16_bits else nullcontext(Contenders())
    with (
        lerobot(bench, "chunk", policy, batch_size=1) as peer,
        in_16_bits as narrow,
    ):
        bench.report(
            f"A {steps}-step chunk, {title}",
            contenders | peer | {"diffpolicy": partial(policy.predict, obs, seed=0)} | narrow,
            flops=steps * count_flops(lambda: plain(*example)),
            pause=SETTLING_SECONDS,
            read_bytes=steps * sum(parameter.nbytes for parameter in plain.parameters()),
        )


@contextmanager
def _with_16_bits(policy: Policy) -> Iterator[Contenders]:
    with TemporaryDirectory() as folder:
        save_policy(policy, Path(folder, "policy"))
        with worker(ROOT, Path(folder), "predict", calls=1, bits=16) as turn:
            yield {"diffpolicy, 16-bit weights": turn}


def _in_onnx_runtime(unet: PlainUnet, example: tuple[Tensor, ...]) -> Callable[..., Tensor]:
    import onnxruntime

    names, options = ["sample", "timestep", "cond"], onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with TemporaryDirectory() as folder:
        torch.onnx.export(unet, example, Path(folder, "unet.onnx"), input_names=names, verbose=False)
        session = onnxruntime.InferenceSession(Path(folder, "unet.onnx"), options)

    def call(*inputs: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})[0])

    return call
