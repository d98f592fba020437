"""Samples a chunk on a GPU with one transfer each way, and for a robot's few rows as a CUDA graph."""

from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from diffpolicy.utils.errors import memory_errors_as_user_errors
from diffpolicy.utils.graphs import Graphed

MAX_GRAPHED_ROWS = 4  # a simulator's batch shrinks as its episodes end, and each size's graph would keep its memory

_samplers: WeakKeyDictionary[nn.Module, Graphed] = WeakKeyDictionary()  # beside policies, which are copied and moved
_lock = Lock()  # a graph has one set of inputs, whichever thread calls


def sample_on_device(
    policy: Any,
    sample: Callable[..., Tensor],
    arguments: tuple[Any, ...],
    generators: Sequence[torch.Generator],
    key: Hashable = None,
) -> np.ndarray:
    """`sample(*arguments)`, which may call `policy.draw_noise(generators)`. `key` has whatever else it depends on."""
    if policy.device.type == "cpu":
        return sample(*arguments).numpy()
    modules = list(policy.modules())
    has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    capture = len(generators) <= MAX_GRAPHED_ROWS and not has_hooks and not torch.is_autocast_enabled("cuda")
    with _lock, memory_errors_as_user_errors("Predict for fewer rows at a time (eval.n_envs), or use device=cpu."):
        key = key, len(generators), _fingerprint(policy, modules)
        return sampler_of(policy)(sample, arguments, generators, key, capture).cpu().numpy()


def sampler_of(policy: Any) -> Graphed:
    if policy not in _samplers or _samplers[policy].device != policy.device:
        _samplers[policy] = Graphed("Sampling", policy.device)
    return _samplers[policy]


def _fingerprint(policy: Any, modules: list[nn.Module]) -> Hashable:
    """What a graph would not notice a change in. It does read the weights' present values."""
    tensors = [each for module in modules for each in (*module._parameters.values(), *module._buffers.values())]
    holders = policy, policy.process
    settings = [value for holder in holders for value in vars(holder).values() if isinstance(value, int | float | str)]
    return *map(id, (*modules, policy.process)), *(each.data_ptr() for each in tensors if each is not None), *settings
