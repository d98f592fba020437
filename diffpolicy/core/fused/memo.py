"""Keeps what was computed from weights alone. Besides the time, that spares a lone chunk from waking other threads."""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from diffpolicy.core.fused.program import Program


class Memo:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        parameters = [parameter for module in modules for parameter in module.parameters()]
        self._counted = [parameter for parameter in parameters if not parameter.is_inference()]
        self._arrays = [parameter.detach().numpy() for parameter in parameters]
        self._kept: tuple[object, Any] = None, None

    def get(self, key: object, compute: Callable[[], Any]) -> Any:
        """Computes anew for another `key` or other weights. First values show writes that no version counts."""
        stamp = key, [parameter._version for parameter in self._counted], [array.item(0) for array in self._arrays]
        kept = self._kept
        if stamp != kept[0]:
            kept = self._kept = stamp, compute()
        return kept[1]


_memos = WeakKeyDictionary[Program, Memo]()


def memo_for(program: Program, modules: Iterable[nn.Module]) -> Memo:
    """`modules` belong to the program's network, which gets a new program when a parameter is replaced."""
    if program not in _memos:
        _memos[program] = Memo(modules)
    return _memos[program]
