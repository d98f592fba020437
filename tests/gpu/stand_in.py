"""A stand-in for a CUDA GPU. It computes on the CPU, and keeps the rules that a GPU would enforce.

- Its tensors say that they are on `cuda:0`, and refuse to be mixed with the host's.
- It counts transfers, and the operations that would make the host wait.

It knows nothing of CUDA's kernels, streams or allocator.
"""

import warnings
from collections import Counter
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda:0")
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "masked_select", "equal"}
FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}
ONLY_LOOK = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "view_as", "expand_as"}


def mark(tensor, name):
    with torch._C.DisableTorchFunction():
        setattr(tensor.untyped_storage(), name, True)
    return tensor


def has(tensor, name):
    return isinstance(tensor, Tensor) and hasattr(tensor.untyped_storage(), name)


def is_cuda(place):
    return isinstance(place, torch.device | str) and str(place).startswith("cuda")


class StandIn(TorchFunctionMode):
    """`counts` has the uploads, downloads and waits so far; `uploaded` has the bytes of each dtype."""

    def __init__(self):
        super().__init__()
        self.counts, self.uploaded, self.free_bytes = Counter(), Counter(), 1 << 30
        self._debug_mode = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        tensors = [
            each
            for each in tree_leaves(args[0] if name == "__deepcopy__" else (args, kwargs))
            if isinstance(each, Tensor)
        ]
        on_gpu = [each for each in tensors if has(each, "on_gpu")]
        if name == "__get__" and on_gpu and (field := func.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[field]
        if name in ("to", "cpu", "cuda"):
            return self._to(name, *args, **kwargs)
        if name == "copy_":
            self._transfer(args[1], has(args[0], "on_gpu"), kwargs.get("non_blocking"))
            return func(*args, **kwargs)
        if name in ONLY_LOOK:
            return func(*args, **kwargs)

        place = kwargs.get("device")
        gives_gpu = is_cuda(place) if place else bool(on_gpu)
        if is_cuda(place):
            kwargs["device"] = "cpu"
        if on_gpu:
            self._check(name, args, kwargs, tensors, on_gpu)
        if gives_gpu and kwargs.get("generator"):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = func(*args, **kwargs)
        if name in FROM_PYTHON and gives_gpu and not has(args[-1], "on_gpu"):
            result = result.clone()
            self._transfer(result, to_gpu=True, non_blocking=False)
        for each in tree_leaves(result) if gives_gpu else ():
            if isinstance(each, Tensor):
                mark(each, "on_gpu")
        return result

    def _check(self, name, args, kwargs, tensors, on_gpu):
        on_host = [each for each in tensors if each.ndim and not has(each, "on_gpu")]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in READS or has(kwargs.get("alpha"), "on_gpu"):
            self._transfer(on_gpu[0], to_gpu=False, non_blocking=False)
        elif name in ("__getitem__", "__setitem__") and has(args[0], "on_gpu"):
            for index in args[1] if isinstance(args[1], tuple) else args[1:2]:
                is_tensor = isinstance(index, Tensor)
                if isinstance(index, list) or (is_tensor and not has(index, "on_gpu") and index.ndim):
                    self._transfer(torch.as_tensor(index), to_gpu=True, non_blocking=False)
                elif is_tensor and has(index, "on_gpu") and (index.dtype is torch.bool or not index.ndim):
                    self._wait()
        elif on_host:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")

    def _to(self, name, values, *args, **kwargs):
        copy, args = kwargs.pop("copy", False), args if name == "to" else [name]
        place, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        was_on_gpu = has(values, "on_gpu")
        to_gpu = is_cuda(place) or (bool(args) and has(args[0], "on_gpu")) if place else was_on_gpu
        self._transfer(values, to_gpu, non_blocking)
        result = values.to(dtype or values.dtype, copy=copy or to_gpu != was_on_gpu)
        return mark(result, "on_gpu") if to_gpu else result

    def _transfer(self, values, to_gpu, non_blocking):
        if has(values, "on_gpu") == to_gpu:
            return
        self.counts["uploads" if to_gpu else "downloads"] += 1
        self.uploaded[values.dtype] += values.nbytes * to_gpu
        if not (non_blocking and has(values, "pinned")):
            self._wait()

    def _wait(self):
        self.counts["waits"] += 1
        if self._debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=5)

    def install(self, monkeypatch):
        for name, value in {
            "device_count": lambda: 1,
            "get_device_capability": lambda device: (8, 0),
            "mem_get_info": lambda device: (self.free_bytes, self.free_bytes),
            "device": nullcontext,
            "set_sync_debug_mode": lambda mode: setattr(self, "_debug_mode", mode),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        empty_like, grouped = torch.empty_like, torch._C._group_tensors_by_device_and_dtype

        def pinnable(values, pin_memory=False, **options):  # other threads are outside the mode
            return mark(empty_like(values, **options), "pinned") if pin_memory else empty_like(values, **options)

        def by_device(lists, with_indices):
            groups = grouped(lists, with_indices).items()
            return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups}

        monkeypatch.setattr(torch, "empty_like", pinnable)
        monkeypatch.setattr(torch._C, "_group_tensors_by_device_and_dtype", by_device)
        return self
