"""`fuse` makes a UNet's whole pass, forward or backward, one call to the CPU kernel.

Axes: B batch, T time, C channels, G condition, S sampling steps. A table (B, sum of 2C) holds every block's FiLM.
"""

from collections.abc import Callable
from functools import cached_property, partial
from operator import is_
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, mish
from torch.nn.modules import module as torch_module

from diffpolicy.core.fused.memo import Memo
from diffpolicy.core.fused.native import suits_kernel
from diffpolicy.core.fused.program import Program
from diffpolicy.models.step_embedding import Timestep
from diffpolicy.models.unet import CausalUnet1D, ConditionalUnet1D, InpaintingUnet1D

HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model) -> Model:
    """Speeds up the UNets in `model`, in place. Their parameters and state dicts stay as they are.

    Call it before replacing any layer. A fused UNet takes the plain path whenever the kernel cannot stand in for it:
    on a GPU, in another precision, under a tracer, with a hook, or once a layer has been replaced.
    """
    for module in model.modules():
        if fused := FUSED_CLASSES.get(type(module)):  # not a subclass, whose `forward` may differ
            module.__class__ = fused
            if isinstance(module, FusedUnet1D):
                module.fused_layers = list(module.modules())[1:]
    return model


class FusedUnet1D(ConditionalUnet1D):
    fused_layers: list[nn.Module]

    def forward(self, sample: Tensor, timestep: Timestep, global_cond: Tensor | None = None) -> Tensor:
        x, padding = self.pad(sample)
        if not (suits_kernel((x,), 0) and (trace := _trace_of(self)) and (program := trace.program(self, x))):
            return super().forward(sample, timestep, global_cond)
        cond = mish(self.diffusion_step_encoder.condition(sample, timestep, global_cond))
        return padding.undo(program(x, linear(cond, *trace.joined_films())))

    def for_sampling(self, sample: Tensor, timesteps: Tensor, global_cond: Tensor) -> Callable[[Tensor, int], Tensor]:
        """`forward` as a function of the sample and an index into `timesteps` (S,), without gradients.

        FiLM is linear, so the steps' share and the observation's are each computed once and then only
        added. Each result is overwritten by the next.
        """
        if torch.compiler.is_compiling() or not (trace := _trace_of(self)):
            return lambda sample, index: self(sample, timesteps[index], global_cond)
        x, padding = self.pad(sample.contiguous())
        program = trace.program(self, x) if suits_kernel((x,), 0) else None
        terms = partial(trace.film_terms, timesteps)
        step_shares, cond_weight = trace.film_memo.get(timesteps.tolist(), terms) if program else terms()
        cond_share = linear(mish(global_cond), cond_weight)
        table = torch.empty_like(cond_share)
        denoise = program.bind(x, table) if program else partial(trace.denoise, self, x, table)

        def step(sample: Tensor, index: int) -> Tensor:
            x.copy_(sample if sample.shape == x.shape else self.pad(sample)[0])
            torch.add(cond_share, step_shares[index], out=table)
            return padding.undo(denoise())

        return step


class FusedCausalUnet1D(FusedUnet1D, CausalUnet1D):
    pass


class FusedInpaintingUnet1D(InpaintingUnet1D):
    unet: FusedUnet1D

    def for_sampling(self, sample: Tensor, timesteps: Tensor, global_cond: Tensor) -> Callable[[Tensor, int], Tensor]:
        step = self.unet.for_sampling(sample, timesteps, global_cond[:, :0])
        return lambda sample, index: step(self.inpaint(sample, global_cond), index)


FUSED_CLASSES: dict[type, Any] = {
    ConditionalUnet1D: FusedUnet1D,
    CausalUnet1D: FusedCausalUnet1D,
    InpaintingUnet1D: FusedInpaintingUnet1D,
}


class _Trace:
    """What is derived from a UNet's layers and the addresses of its parameters, and a quick test that it still holds.

    torch has no public way to ask about hooks, and its walks over modules take longer than a small network does.
    """

    def __init__(self, unet: FusedUnet1D) -> None:
        modules = list(unet.modules())
        self._has_fused_layers = modules[1:] == unet.fused_layers
        self._step_encoder, self._films = unet.diffusion_step_encoder, unet.films() if self._has_fused_layers else []
        self._widths = [film.out_features for film in self._films]
        self._programs: dict[torch.Size, Program] = {}
        self._hooks = [getattr(module, f"_{name}") for module in modules for name in HOOKS]
        self._hooks += [getattr(torch_module, f"_global_{name}") for name in HOOKS]
        self._attributes = [vars(layer) for layer in modules[1:]]
        self._containers = [each for module in modules for each in (module._modules, module._parameters) if each]
        self._parameters = list(unet.parameters())
        self._members, self._addresses = self._state()

    def is_current(self) -> bool:
        members, addresses = self._state()
        is_same = len(members) == len(self._members) and all(map(is_, members, self._members))
        return is_same and addresses == self._addresses

    def is_customised(self) -> bool:
        """Whether the user's Python must run at every pass."""
        return not self._has_fused_layers or any(self._hooks) or any("forward" in each for each in self._attributes)

    def program(self, unet: FusedUnet1D, x: Tensor) -> Program | None:
        """`denoise` for rows of this shape, unless the kernel cannot run all of it."""
        if (shape := x.shape[1:]) not in self._programs:
            self._programs[shape] = Program(partial(self.denoise, unet), [shape, (sum(self._widths),)])
        program = self._programs[shape]
        return program if program.suits_kernel and suits_kernel((), len(x) * program.products) else None

    def denoise(self, unet: FusedUnet1D, x: Tensor, table: Tensor) -> Tensor:
        return unet.denoise(x, iter(table.split(self._widths, dim=1)))

    def joined_films(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of all FiLM layers as one."""
        return torch.cat([film.weight for film in self._films]), torch.cat([film.bias for film in self._films])

    def film_terms(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Each timestep's share of the table, and the weight that gives an observation's."""
        steps, (weight, bias) = mish(self._step_encoder(timesteps)), self.joined_films()
        return linear(steps, weight[:, : steps.shape[1]], bias), weight[:, steps.shape[1] :].contiguous()

    @cached_property
    def film_memo(self) -> Memo:
        """Besides the time, keeping `film_terms` spares a lone chunk from waking other threads."""
        return Memo([parameter for layer in (self._step_encoder, *self._films) for parameter in layer.parameters()])

    def _state(self) -> tuple[list[Any], list[int]]:
        members = [member for container in self._containers for member in container.values()]
        return members, list(map(Tensor.data_ptr, self._parameters))


_traces = WeakKeyDictionary[FusedUnet1D, _Trace]()  # beside the networks, since a copy must not share their addresses


def _trace_of(unet: FusedUnet1D) -> _Trace | None:
    trace = _traces.get(unet)
    if trace is None or not trace.is_current():
        trace = _traces[unet] = _Trace(unet)
    return None if trace.is_customised() else trace
