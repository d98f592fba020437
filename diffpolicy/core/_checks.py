"""Argument checks that the package shares. Each raises ValueError with the cause and the fix."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def as_integer(number: Any, name: str, minimum: int | None = 0) -> int:
    """Return `number` as an int. NumPy's integers pass; floats and bools do not."""
    # Converting a symbolic size would freeze it into the exported graph.
    if type(number) is not int and not isinstance(number, torch.SymInt):
        try:
            if isinstance(number, bool):
                raise TypeError
            number = operator.index(number)
        except TypeError:
            raise ValueError(f"{name} must be an integer, got {number!r}.") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}.")
    return number


def as_integers(numbers: Any, count: int, name: str, minimum: int = 0) -> tuple[int, ...]:
    """Return `count` integers, from that many or from one that stands for all."""
    numbers = tuple(numbers) if isinstance(numbers, Iterable) else (numbers,) * count
    if len(numbers) != count:
        raise ValueError(f"{name} must be one integer or {count}, one for each axis; got {numbers}.")
    return tuple(as_integer(number, name, minimum) for number in numbers)


def pairs_by_axis(widths: Any, ndim: int) -> dict[int, tuple[Any, Any]]:
    """Check the form {axis: (before, after)}, and number the axes from the end."""
    try:
        pairs = [(before, after) for before, after in widths.values()]
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"widths must be {{axis: (before, after)}}, got {widths!r}.") from None
    return dict(zip(from_end(widths, ndim), pairs, strict=True))


def from_end(axes: Iterable[int], ndim: int) -> list[int]:
    """Number distinct axes from the end, so that -1 is the last."""
    result = []
    for given in axes:
        axis = as_integer(given, "An axis", minimum=None)
        if not -ndim <= axis < ndim:
            raise ValueError(f"A {ndim}-D tensor has no axis {axis}. Name one from {-ndim} to {ndim - 1}.")
        axis = axis % ndim - ndim
        if axis in result:
            raise ValueError(f"Axis {axis + ndim} and axis {axis} are the same one. Name it only once.")
        result.append(axis)
    return result


def as_fill(value: Any, dtype: torch.dtype) -> Any:
    """Return a fill value as the kind of number that `dtype` stores, if it can hold it.

    Rounding to the nearest float is fine. Overflow, underflow to zero, and the loss of a fraction or an
    imaginary part are not.
    """
    if type(value) is int and value == 0:
        return value
    if isinstance(value, Tensor):
        # Judged by dtype alone, since reading a tensor's contents would stall the device.
        if not torch.can_cast(value.dtype, dtype):
            raise ValueError(f"A {value.dtype} value cannot fill a {dtype} tensor. Convert one of the two.")
        return value.to(dtype)

    if hasattr(value, "item") and value.ndim == 0:  # a NumPy scalar
        value = value.item()
    if not isinstance(value, (int, float, complex)):
        raise ValueError(f"value must be a number or a tensor, got {value!r}.")

    real, imaginary = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    if not _holds(dtype, real) or (imaginary != 0 and not (dtype.is_complex and _holds(dtype, imaginary))):
        raise ValueError(f"{dtype} cannot hold value={value!r}. Choose another value, or convert the tensor.")
    if dtype.is_complex:
        return complex(value)
    return float(real) if dtype.is_floating_point else int(real)


def _holds(dtype: torch.dtype, number: float) -> bool:
    if dtype == torch.bool:
        return number in (0, 1)
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max and number == int(number)
    limits = torch.finfo(dtype)
    overflows = limits.max < abs(number) < float("inf")
    underflows = 0 < abs(number) <= limits.smallest_normal * limits.eps / 2
    return not (overflows or underflows)
