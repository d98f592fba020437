"""Compares weights from a file with those of the network that is to take them."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

Weights = Mapping[str, Tensor]


class Misfit(NamedTuple):
    name: str
    given: str
    own: str


def first_misfit(given: Weights, own: Weights) -> Misfit | None:
    """A tensor that only one side has, or has in another shape, or not as floats."""
    described = (Misfit(name, _describe(given.get(name)), _describe(own.get(name))) for name in {**own, **given})
    return next((each for each in described if each.given != each.own), None)


def first_not_finite(given: Weights, own: Weights) -> str | None:
    """Of weights that fit. An infinity that the network was built with, as in an attention mask, is no fault."""
    for name, built in own.items():
        values = given[name].to(built.dtype)
        if not values.isfinite().all() and not (values.isfinite() | (values == built)).all():
            return name
    return None


def with_batch_counts(given: Weights, own: Weights) -> dict[str, Tensor]:
    """Other libraries' files may leave out BatchNorm's counters, which nothing here reads."""
    return {name: count for name, count in own.items() if name.endswith("num_batches_tracked")} | dict(given)


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return f"{list(tensor.shape)}{'' if tensor.is_floating_point() else f' of {tensor.dtype}'}"
