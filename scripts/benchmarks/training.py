"""The UNet's forward and backward pass, and whole training steps with their data loading."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from diffusers.training_utils import EMAModel

from benchmarks import arm
from benchmarks.plain_unet import plain_twin
from benchmarks.subjects import PAPER, arm_trainer, lerobot, new_trainer
from benchmarks.timing import Bench, Contenders, count_flops
from diffpolicy.config.settings import OptimizerSettings
from diffpolicy.policy import Policy
from diffpolicy.training.feed import prefetch
from diffpolicy.training.optimizer import Optimizer
from diffpolicy.training.precision import cpu_has_bfloat16
from diffpolicy.training.trainer import Trainer


def run_backward(bench: Bench) -> None:
    policy, rows = new_trainer(bench, *PAPER).policy, 256
    plain = plain_twin(policy)
    inputs = [
        x.to(bench.device) for x in (torch.randn(rows, 16, 2), torch.randint(100, (rows,)), torch.randn(rows, 40))
    ]

    def forward_and_backward(unet: Any, bfloat16: bool = False) -> None:
        unet.zero_grad()
        with torch.autocast(bench.device.type, torch.bfloat16, enabled=bfloat16):
            loss = unet(*inputs).float().square().mean()
        loss.backward()

    contenders: Contenders = {"Eager PyTorch": partial(forward_and_backward, plain)}
    if bench.compile:
        contenders["torch.compile"] = partial(forward_and_backward, torch.compile(plain, dynamic=False))
    contenders["diffpolicy"] = partial(forward_and_backward, policy.denoiser)
    if bench.device.type == "cuda" or cpu_has_bfloat16():
        contenders["Eager PyTorch, bf16"] = partial(forward_and_backward, plain, bfloat16=True)
        contenders["diffpolicy, bf16"] = partial(forward_and_backward, policy.denoiser, bfloat16=True)
    flops = 3 * rows * count_flops(lambda: plain(*(x[:1] for x in inputs)))
    with lerobot(bench, "backward", policy, rows) as peer:
        bench.report(f"Forward and backward, paper-size UNet, batch {rows}", contenders | peer, flops)


def run_default_step(bench: Bench) -> None:
    for recipe in arm.RECIPES:
        trainer = arm_trainer(bench, recipe)
        plain = _with_plain_unet(trainer.ema.policy).train().requires_grad_()  # the trained one may be compiled
        # A matrix at a time, with our Muon: torch's iterates in bfloat16, which on many CPUs would swamp the rest.
        optimizers = Optimizer(plain, OptimizerSettings(lr=1e-4, muon_lr=1e-3, weight_decay=0), total_steps=1).parts
        contenders = {
            "Eager PyTorch": _plain_step(trainer, plain, *optimizers.values()),
            "diffpolicy": _our_step(trainer),
        }
        if trainer.captures:
            contenders["diffpolicy, train.compile=false"] = _our_step(arm_trainer(bench, recipe, compiles=False))
        if bench.compile:
            contenders["diffpolicy, train.compile=true"] = _our_step(arm_trainer(bench, recipe, compiles=True))
        title = f"A training step of the default {recipe} recipe, batch {trainer.config.train.batch_size}"
        bench.report(title, contenders, _step_flops(trainer, plain))


def run_image_step(bench: Bench) -> None:
    trainer = new_trainer(bench, "recipe=paper", "task=pusht_image")
    plain = _with_plain_unet(trainer.policy)
    contenders: Contenders = {"Eager PyTorch": _plain_step(trainer, plain, torch.optim.AdamW(plain.parameters(), 1e-4))}
    with lerobot(bench, "image_step", trainer.policy, trainer.config.train.batch_size) as peer:
        bench.report(
            f"A training step of the paper's image policy, batch {trainer.config.train.batch_size}",
            contenders | peer | {"diffpolicy": _our_step(trainer)},
            _step_flops(trainer, plain),
        )


def _with_plain_unet(policy: Policy) -> Policy:
    plain = deepcopy(policy)
    plain.denoiser = plain_twin(policy)
    return plain


def _our_step(trainer: Trainer) -> Callable[[], object]:
    batches = prefetch(trainer.load_batch, 0, trainer.feed.workers)
    return lambda: trainer.train_step(next(batches))


def _plain_step(trainer: Trainer, policy: Policy, *optimizers: torch.optim.Optimizer) -> Callable[[], None]:
    """Batches come from the host, as they would from a DataLoader."""
    ema = EMAModel(policy.parameters())

    @patch("diffpolicy.core.fused.native.load_kernel", lambda: None)
    @patch("diffpolicy.training.muon.MAX_PADDED", (0, 0))
    def step() -> None:
        policy.zero_grad()
        _loss(trainer, policy, trainer.config.train.batch_size).backward()
        if max_norm := trainer.config.optimizer.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(policy.parameters(), max_norm)
        for optimizer in optimizers:
            optimizer.step()
        ema.step(policy.parameters())

    return step


def _loss(trainer: Trainer, policy: Policy, rows: int) -> torch.Tensor:
    train, generator = trainer.config.train, torch.Generator()
    batch = policy.preprocessor.transform_batch(
        trainer.windows.batch(torch.randint(len(trainer.windows), (rows,))), generator
    )
    return policy.compute_loss(batch, generator, slice(None), train.noise_draws, train.mask_padding, mixup=train.mixup)


@patch("diffpolicy.core.fused.native.load_kernel", lambda: None)
def _step_flops(trainer: Trainer, plain: Policy) -> int:
    return 3 * trainer.config.train.batch_size * count_flops(lambda: _loss(trainer, plain, rows=1))
