"""Compares weights from a file with those of the network that is to take them."""

from collections.abc import Mapping

from torch import Tensor, nn

from diffpolicy.utils.errors import UserError

Weights = Mapping[str, Tensor]


def first_misfit(given: Weights, network: nn.Module) -> str | None:
    """Describes a tensor that only one side has, or has in another shape, or not as floats."""
    own = network.state_dict()
    for name in {**own, **given}:
        found, expected = _describe(given.get(name)), _describe(own.get(name))
        if found != expected:
            return f"{name!r:.200} is {found}, not {expected} as in the network"
    return None


def load_finite(given: Weights, network: nn.Module, origin: object) -> None:
    """Load weights that fit. An infinity that the network was built with, as in an attention mask, is no fault."""
    for name, built in network.state_dict().items():
        values = given[name].to(built.dtype)
        if not values.isfinite().all() and not (values.isfinite() | (values == built)).all():
            raise UserError(f"'{name}' in {origin} holds a NaN or an infinity. Use an earlier checkpoint.")
    network.load_state_dict(given)


def with_batch_counts(given: Weights, network: nn.Module) -> dict[str, Tensor]:
    """Other libraries' files may leave out BatchNorm's counters, which nothing here reads."""
    return {name: n for name, n in network.state_dict().items() if name.endswith("num_batches_tracked")} | dict(given)


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return f"{list(tensor.shape)}{'' if tensor.is_floating_point() else f' of {tensor.dtype}'}"
