"""Teaches the denoiser the chunks that went well, by advantage-weighted regression, so that offsets add up."""

from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.config.settings import OptimizerSettings
from diffpolicy.improvement.experience import Examples
from diffpolicy.improvement.learner import minimise
from diffpolicy.policy import Policy
from diffpolicy.recipe.fine_tuning import RATE_SHARE
from diffpolicy.registry import validate

BATCH_SIZE, WARMUP_STEPS = 128, 10
GENTLE_RATE = 1e-4
SHARPNESS, MAX_LOG_WEIGHT = 1.5, 2.0  # for each deviation of the advantage


def lowered_rates(run_settings: dict[str, Any], share: float) -> OptimizerSettings:
    """A share of those that trained the policy. If they are not known, a rate that is safe for any network."""
    if "optimizer" not in run_settings:
        return OptimizerSettings(name="adamw", lr=GENTLE_RATE)
    rates = validate(OptimizerSettings, run_settings["optimizer"])
    return rates.model_copy(update={"lr": share * rates.lr, "muon_lr": share * rates.muon_lr})


def distil(policy: Policy, examples: Examples, advantages: Tensor, run_settings: dict[str, Any], steps: int) -> None:
    """The encoders stay as they are, and so do the features that the critic knows. `advantages` may be -inf."""
    known = advantages[advantages.isfinite()]
    if len(known) < 2 or not known.std():
        return
    weights = (SHARPNESS * (advantages - known.mean()) / known.std()).clamp(max=MAX_LOG_WEIGHT).exp()
    batches = torch.multinomial(weights, steps * BATCH_SIZE, replacement=True).view(steps, -1)

    def loss(step: int) -> Tensor:
        features, windows = (each[batches[step]].to(policy.device) for each in examples)
        noisy, timestep, target = policy.process.noised(windows, torch.default_generator)
        return policy.weighted_errors(policy.denoiser(noisy, timestep, policy.encoder.mlp(features)), target).mean()

    networks = nn.ModuleList([policy.encoder.mlp, policy.denoiser]).requires_grad_()
    rates = lowered_rates(run_settings, RATE_SHARE).model_copy(update={"warmup_steps": WARMUP_STEPS})
    minimise("Distilling", networks, loss, steps, rates)
    networks.requires_grad_(False).zero_grad()
