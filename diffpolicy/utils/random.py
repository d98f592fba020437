"""Seeded generators. They are on the CPU, so that a seed gives the same draws on every device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffpolicy.utils.transfers import upload

CPU = torch.device("cpu")
Generators = torch.Generator | Sequence[torch.Generator]
Sampler = Callable[..., Tensor]
"""Such as `torch.randn`: it draws on the CPU, from its argument `generator`."""

_noted: ContextVar[list[tuple[Sampler, Tensor]] | None] = ContextVar("noted", default=None)
_supplied: ContextVar[list[Tensor] | None] = ContextVar("supplied", default=None)


def new_generator(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if seed is None else int(seed))


def draw(sampler: Sampler, *arguments: Any, generator: Generators, device: torch.device) -> Tensor:
    """`sampler(*arguments, generator=generator)` on `device`, in a way that lets a CUDA graph be given new draws."""
    if device.type == "cpu":
        return sampler(*arguments, generator=generator)
    if supplied := _supplied.get():
        return supplied.pop(0)
    values = sampler(*arguments, generator=generator)
    if (noted := _noted.get()) is not None:
        noted.append((partial(sampler, *arguments), values))
    return upload(values, device)


def randn_rows(shape: Sequence[int], generator: Sequence[torch.Generator]) -> Tensor:
    """A row of normal noise from each generator."""
    return torch.stack([torch.randn(shape, generator=each) for each in generator])


def note_draws(function: Callable[[], Tensor], generator: Generators) -> tuple[Tensor, list[Sampler] | None]:
    """Its result, and the samplers that repeat its calls of `draw`. None if they are not all that it drew."""
    generators = [generator] if isinstance(generator, torch.Generator) else generator
    before, noted = [each.get_state() for each in generators], list[tuple[Sampler, Tensor]]()
    with _set(_noted, noted):
        result = function()
    after = [each.get_state() for each in generators]
    _restore(generators, before)
    is_all = all(torch.equal(sampler(generator=generator), values) for sampler, values in noted)
    is_all &= all(torch.equal(each.get_state(), state) for each, state in zip(generators, after, strict=True))
    _restore(generators, after)
    return result, [sampler for sampler, _ in noted] if is_all else None


def with_draws(function: Callable[[], Tensor], drawn: Sequence[Tensor]) -> Tensor:
    """Its result, when its calls of `draw` return these in turn."""
    with _set(_supplied, list(drawn)):
        return function()


@contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _restore(generators: Sequence[torch.Generator], states: Sequence[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


@dataclass(frozen=True)
class BatchRandom:
    """Draws for a whole batch and returns `rows`, so that a sample gets the same draws in any micro-batch."""

    generator: torch.Generator
    batch_size: int
    rows: slice
    device: torch.device = CPU

    def rand(self, *shape: int) -> Tensor:
        return draw(torch.rand, self.batch_size, *shape, generator=self.generator, device=self.device)[self.rows]

    def randint(self, high: int) -> Tensor:
        return draw(torch.randint, high, (self.batch_size,), generator=self.generator, device=self.device)[self.rows]
