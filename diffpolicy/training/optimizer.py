"""AdamW, alone or with Muon, under a warm-up and cosine schedule."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from diffpolicy.training.muon import Muon

MIN_HIDDEN_WIDTH = 16
SCALER_STATE = {"scale", "_growth_tracker"}


class Optimizer:
    """With `name="muon"`, Muon takes the inner matrices and convolutions and AdamW the rest.

    Whatever a submodule's `pretrained_parameters()` returns gets AdamW at `pretrained_lr`, if that is given.
    """

    def __init__(
        self,
        model: nn.Module,
        total_steps: int,
        scale_loss: bool,
        *,
        name: Literal["adamw", "muon"],
        lr: float,
        muon_lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        warmup_steps: int,
        max_grad_norm: float | None,
        pretrained_lr: float | None = None,
    ) -> None:
        self.total_steps, self.warmup_steps, self.max_grad_norm = total_steps, warmup_steps, max_grad_norm
        self.lr = lr
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        pretrained = _pretrained(model) if pretrained_lr is not None else set()
        fresh = [p for p in self._parameters if p not in pretrained]
        inner = [p for p in fresh if name == "muon" and _is_inner(p)]
        rest = [p for p in fresh if name != "muon" or not _is_inner(p)]
        self.parts: dict[str, torch.optim.Optimizer] = {
            "adamw": torch.optim.AdamW(rest, lr, betas, weight_decay=weight_decay, fused=True)
        }
        if inner:
            self.parts["muon"] = Muon(inner, muon_lr, weight_decay)
        if tuned := [p for p in self._parameters if p in pretrained]:
            self.parts["pretrained"] = torch.optim.AdamW(
                tuned, pretrained_lr or 0, betas, weight_decay=weight_decay, fused=True
            )
        self.scaler = torch.GradScaler(self._parameters[0].device.type, enabled=scale_loss)
        self._peak_rates = {name: part.defaults["lr"] for name, part in self.parts.items()}

    def schedule(self, step: int) -> float:
        """The share of the peak rate at `step`, counted from 1."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        return (1 + math.cos(math.pi * (step - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps))) / 2

    def backward(self, loss: Tensor | Iterable[Tensor]) -> float:
        """Compute and clip the gradients of a loss, or of the sum of several. Returns their norm before clipping."""
        for part in self.parts.values():
            part.zero_grad()
        for term in [loss] if isinstance(loss, Tensor) else loss:
            self.scaler.scale(term).backward()
        for part in self.parts.values():
            self.scaler.unscale_(part)
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        if self.max_grad_norm and norm > self.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self.max_grad_norm, norm)
        return float(norm)

    def step(self, step: int) -> None:
        """With loss scaling, a part whose gradients overflowed is skipped, and the scale lowered."""
        for name, part in self.parts.items():
            part.param_groups[0]["lr"] = self._peak_rates[name] * self.schedule(step)
            self.scaler.step(part)
        self.scaler.update()

    def state_dict(self) -> dict[str, Tensor]:
        """The moments and the loss scale. Rates come from the config and the step."""
        scaler = self.scaler.state_dict()
        return {key: torch.tensor(scaler[key]) for key in SCALER_STATE if scaler} | {
            f"{name}.{index}.{moment}": values
            for name, part in self.parts.items()
            for index, moments in part.state_dict()["state"].items()
            for moment, values in moments.items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        states: dict[str, dict[int, dict[str, Any]]] = {name: {} for name in self.parts}
        for key in tensors.keys() - SCALER_STATE:
            name, index, moment = key.split(".")
            states[name].setdefault(int(index), {})[moment] = tensors[key].clone()
        scaler = {key: tensors[key].item() for key in tensors.keys() & SCALER_STATE}
        self.scaler.load_state_dict(self.scaler.state_dict() | scaler)
        for name, part in self.parts.items():
            part.load_state_dict(part.state_dict() | {"state": states[name]})


def _pretrained(model: nn.Module) -> set[Tensor]:
    return {p for module in model.modules() for p in getattr(module, "pretrained_parameters", list)()}


def _is_inner(parameter: Tensor) -> bool:
    """Layers that read or write a few raw columns do better under AdamW."""
    return parameter.ndim >= 2 and min(parameter.shape[:2]) >= MIN_HIDDEN_WIDTH
