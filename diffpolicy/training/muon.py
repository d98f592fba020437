"""Muon (Jordan et al., 2024): momentum, orthogonalised before it is applied.

torch.optim.Muon refuses convolution weights, and always iterates in bfloat16, which is 25 to 100 times
slower than float32 on a CPU without it. This one also treats matrices of equal size together.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from diffpolicy.core.fused.muon import muon_update, suits_muon

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 4
MOMENTUM = 0.95


def orthogonalize(matrices: list[Tensor]) -> list[Tensor]:
    """Matrices whose shorter sides are equal -> the same with every singular value near 1."""
    wide = [m if m.shape[0] <= m.shape[1] else m.T for m in matrices]
    gram = torch.stack([m @ m.T for m in wide])
    # At least the largest squared singular value, or the iteration diverges. Below the floor, the norm underflows.
    size = gram.norm(dim=(1, 2), keepdim=True).clamp(min=1e-16)
    gram = gram / size
    # Each iteration multiplies a matrix by a polynomial of its Gram matrix. Gathering those small square
    # factors, and applying them once, spares most of the products with the wide one.
    a, b, c = NEWTON_SCHULZ
    factors: list[Tensor] = []
    for _ in range(ITERATIONS):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(gram.baddbmm(gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    products = reduce(torch.bmm, factors) * size.rsqrt()
    return [p @ m if m is w else m @ p for p, m, w in zip(products, matrices, wide, strict=True)]


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_size, small = defaultdict(list), []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not (state := self.state[parameter]):
                    state["momentum"] = torch.zeros_like(parameter)
                if suits_muon(*(tensors := (parameter, state["momentum"], parameter.grad))):
                    small.append(tensors)
                else:
                    by_size[min(len(parameter), parameter.numel() // len(parameter))].append(parameter)
            if small:
                muon_update(small, group["lr"], group["weight_decay"], MOMENTUM, ITERATIONS, *NEWTON_SCHULZ)
            for parameters in by_size.values():
                self._update(parameters, group["lr"], group["weight_decay"])

    def _update(self, parameters: list[Any], lr: float, weight_decay: float) -> None:
        gradients, momenta = [p.grad for p in parameters], [self.state[p]["momentum"] for p in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        ahead = torch._foreach_lerp(gradients, momenta, MOMENTUM)  # Nesterov
        for parameter, update in zip(parameters, orthogonalize([m.flatten(1) for m in ahead]), strict=True):
            rows, columns = update.shape
            step_size = lr * max(1, rows / columns) ** 0.5
            parameter.mul_(1 - lr * weight_decay).sub_(update.view_as(parameter), alpha=step_size)
