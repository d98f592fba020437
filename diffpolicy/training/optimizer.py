"""AdamW, alone or with Muon, under a warm-up and cosine schedule."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.config.settings import OptimizerSettings
from diffpolicy.training.muon import Muon

MIN_HIDDEN_WIDTH = 16
SCALER_STATE = {"scale", "_growth_tracker"}


class Optimizer:
    """With `name="muon"`, Muon takes the hidden matrices and convolutions and AdamW the rest.

    Whatever a submodule's `pretrained_parameters()` returns gets AdamW at `pretrained_lr`.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: OptimizerSettings,
        total_steps: int,
        scale_loss: bool = False,
        restart: int = 0,
    ) -> None:
        """The schedule runs to its end by step `restart`, if that is given, and then once more."""
        self.settings, self.total_steps, self._restart = settings, total_steps, restart
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        pretrained = {p for module in model.modules() for p in getattr(module, "pretrained_parameters", list)()}
        hidden = {p for p in self._parameters if settings.name == "muon" and _is_hidden(p)} - pretrained
        adamw = partial(torch.optim.AdamW, betas=settings.betas, weight_decay=settings.weight_decay, fused=True)
        self.parts: dict[str, torch.optim.Optimizer] = {
            "adamw": adamw([p for p in self._parameters if p not in hidden and p not in pretrained], settings.lr)
        }
        if hidden:
            matrices = [p for p in self._parameters if p in hidden]
            self.parts["muon"] = Muon(matrices, settings.muon_lr, settings.weight_decay)
        if tuned := [p for p in self._parameters if p in pretrained]:
            self.parts["pretrained"] = adamw(tuned, settings.pretrained_lr)
        self.scaler = torch.GradScaler(self._parameters[0].device.type, enabled=scale_loss)

    def schedule(self, step: int) -> float:
        """The share of the peak rate at `step`, counted from 1."""
        warmup, total = self.settings.warmup_steps, self._restart
        if step > self._restart:
            step, total = step - self._restart, self.total_steps - self._restart
        if step <= warmup:
            return step / warmup
        return (1 + math.cos(math.pi * (step - 1 - warmup) / (total - warmup))) / 2

    def zero_grad(self) -> None:
        for part in self.parts.values():
            part.zero_grad()

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def clip_gradients(self) -> Tensor:
        """Returns their norm before clipping."""
        for part in self.parts.values():
            self.scaler.unscale_(part)
        gradients = [gradient for p in self._parameters if (gradient := p.grad) is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()  # torch's own helpers take longer than a GPU does
        if (max_norm := self.settings.max_grad_norm) and (not norm.is_cpu or norm > max_norm):  # asking would wait
            torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def step(self, step: int) -> None:
        """With loss scaling, a part whose gradients overflowed is skipped, and the scale lowered."""
        for part in self.parts.values():
            part.param_groups[0]["lr"] = part.defaults["lr"] * self.schedule(step)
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


def _is_hidden(parameter: Tensor) -> bool:
    """Layers that read or write a few raw columns do better under AdamW."""
    return parameter.ndim >= 2 and min(parameter.shape[:2]) >= MIN_HIDDEN_WIDTH
