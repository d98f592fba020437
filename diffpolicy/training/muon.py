"""Muon (Jordan et al., 2024): momentum, orthogonalised before it is applied.

torch.optim.Muon refuses convolution weights, and always iterates in bfloat16, which is 25 to 100 times
slower than float32 on a CPU without it. This one also treats matrices of equal size together.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from diffpolicy.core.fused.muon import muon_update, suits_muon
from diffpolicy.utils.transfers import constant, upload

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 4
MOMENTUM = 0.95
MAX_PADDED = (128, 1024)  # the sides of a matrix that a GPU takes longer to be told about than to multiply


def orthogonalize(matrices: list[Tensor]) -> list[Tensor]:
    """Matrices whose shorter sides are equal -> the same with every singular value near 1."""
    wide = [m if m.shape[0] <= m.shape[1] else m.T for m in matrices]
    products = _inverse_root(torch.stack([m @ m.T for m in wide]))
    return [p @ m if m is w else m @ p for p, m, w in zip(products, matrices, wide, strict=True)]


def _updates(weights: list[Tensor]) -> list[Tensor]:
    """Momenta in the shapes of their weights -> the steps for a learning rate of 1."""
    updates = orthogonalize([each.flatten(1) for each in weights])
    return [update.view_as(each) * _scale(each.shape) for update, each in zip(updates, weights, strict=True)]


def _padded_updates(weights: list[Tensor]) -> list[Tensor]:
    """`_updates` of any shapes, as one batch. The zeros that fill it change no singular value."""
    places, scales, shape = _layout(tuple(each.shape for each in weights), weights[0].device)
    wide = weights[0].new_zeros(shape)
    wide.view(-1).index_copy_(0, places, _flatten_dense_tensors(weights))
    return _unflatten_dense_tensors((_inverse_root(wide @ wide.mT) * scales @ wide).take(places), weights)


@lru_cache(maxsize=4)
def _layout(shapes: tuple[torch.Size, ...], device: torch.device) -> tuple[Tensor, Tensor, torch.Size]:
    """Where the entries go in a batch that has the tall matrices transposed, their scales (N,1,1), and its shape."""
    sides = list(map(_sides, shapes))
    batch = torch.Size([len(sides), max(map(min, sides)), max(map(max, sides))])
    slots = zip(torch.arange(batch.numel()).view(batch), sides, strict=True)
    places = [(slot if rows <= columns else slot.T)[:rows, :columns].flatten() for slot, (rows, columns) in slots]
    return upload(torch.cat(places), device), constant([[[_scale(each)]] for each in shapes], device), batch


def _sides(shape: torch.Size) -> tuple[int, int]:
    return shape[0], shape.numel() // shape[0]


def _scale(shape: torch.Size) -> float:
    rows, columns = _sides(shape)
    return max(1, rows / columns) ** 0.5


def _inverse_root(gram: Tensor) -> Tensor:
    """Roughly, of Gram matrices (N,S,S), by Newton-Schulz iteration."""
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
    return reduce(torch.bmm, factors) * size.rsqrt()


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_size, small, padded = defaultdict(list), [], []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not (state := self.state[parameter]):
                    state["momentum"] = torch.zeros_like(parameter)
                short, long = sorted(_sides(parameter.shape))
                if parameter.is_cuda and short <= MAX_PADDED[0] and long <= MAX_PADDED[1]:
                    padded.append(parameter)
                elif suits_muon(*(tensors := (parameter, state["momentum"], parameter.grad))):
                    small.append(tensors)
                else:
                    by_size[short].append(parameter)
            if small:
                muon_update(small, group["lr"], group["weight_decay"], MOMENTUM, ITERATIONS, *NEWTON_SCHULZ)
            if padded:
                self._update(padded, _padded_updates, group["lr"], group["weight_decay"])
            for parameters in by_size.values():
                self._update(parameters, _updates, group["lr"], group["weight_decay"])

    def _update(self, parameters: list[Any], updates: Callable[..., Any], lr: float, weight_decay: float) -> None:
        gradients, momenta = [p.grad for p in parameters], [self.state[p]["momentum"] for p in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        ahead = torch._foreach_lerp(gradients, momenta, MOMENTUM)  # Nesterov
        torch._foreach_mul_(parameters, 1 - lr * weight_decay)
        torch._foreach_sub_(parameters, updates(ahead), alpha=lr)
