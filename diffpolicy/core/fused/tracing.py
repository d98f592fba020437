"""Keeps a network's `Program` for as long as nothing that it relies on has changed.

torch has no public way to ask about hooks, and its walks over modules take longer than a small network does.
"""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from diffpolicy.core.fused.native import suits_kernel
from diffpolicy.core.fused.program import Program

HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


class _Snapshot:
    def __init__(self, network: nn.Module) -> None:
        modules = list(network.modules())
        self.layers = modules[1:]
        self.programs: dict[tuple[Any, ...], Program] = {}
        self._hooks = [getattr(module, f"_{name}") for module in modules for name in HOOKS]
        self._hooks += [getattr(torch_module, f"_global_{name}") for name in HOOKS]
        self._attributes = [vars(layer) for layer in self.layers]
        self._holders = [held for module in modules for held in (module._modules, module._parameters) if held]
        self._parameters = list(network.parameters())
        self._members, self._addresses = self._state()

    def is_current(self) -> bool:
        members, addresses = self._state()
        return (
            addresses == self._addresses
            and len(members) == len(self._members)
            and all(map(is_, members, self._members))
        )

    def is_customised(self, layers: Sequence[nn.Module]) -> bool:
        return (
            self.layers != layers or any(self._hooks) or any("forward" in attributes for attributes in self._attributes)
        )

    def _state(self) -> tuple[list[Any], list[int]]:
        return [member for held in self._holders for member in held.values()], list(
            map(Tensor.data_ptr, self._parameters)
        )


_snapshots = WeakKeyDictionary[nn.Module, _Snapshot]()


def is_customised(network: nn.Module, layers: Sequence[nn.Module]) -> bool:
    """Whether Python must run at every pass: for a hook, or for layers other than `layers`."""
    modules = list(network.modules())
    return modules[1:] != layers or any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def program_for(
    network: nn.Module,
    layers: Sequence[nn.Module],
    function: Callable[..., Tensor],
    x: Tensor,
    *shapes: tuple[int, ...],
) -> Program | None:
    """`function` of `x`, and of further inputs with rows of `shapes`. None unless the kernel can run all of it."""
    if not suits_kernel((x,), 0) or (snapshot := _current(network)).is_customised(layers):
        return None
    if (key := (x.shape[1:], *shapes)) not in snapshot.programs:
        snapshot.programs[key] = Program(function, key)
    program = snapshot.programs[key]
    return program if program.suits_kernel and suits_kernel((), len(x) * program.products) else None


def _current(network: nn.Module) -> _Snapshot:
    snapshot = _snapshots.get(network)
    if snapshot is None or not snapshot.is_current():
        snapshot = _snapshots[network] = _Snapshot(network)
    return snapshot
