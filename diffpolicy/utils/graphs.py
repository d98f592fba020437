"""Repeats a function on a GPU for one upload and one launch, as a CUDA graph. Each short cut is checked first.

With arguments of the same shapes, successive calls go through these stages:

1. Run plainly, noting what the function draws. From now on, arguments and draws arrive in one transfer.
2. Run, watching for anything that waits for the GPU, which no graph can hold. Then capture the graph.
3. Replay it, undo that, run plainly, and compare.
4. Replay it.
"""

import os
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from diffpolicy.utils.console import warn
from diffpolicy.utils.errors import gist
from diffpolicy.utils.random import Generators, Sampler, note_draws, with_draws
from diffpolicy.utils.transfers import Packed

SWITCH = "DIFFPOLICY_CUDA_GRAPHS"
MAX_SHAPES = 16
RESULT_TOLERANCE = 1e-3  # of the largest value
STATE_TOLERANCE = 0.1  # of the change. Gradients are summed in no fixed order, and Adam magnifies the smallest

Run = Callable[[Sequence[Tensor]], Tensor]
State = Sequence[Sequence[Tensor]]
_capturing = threading.Lock()  # PyTorch allows a process one capture at a time


@dataclass
class _Capture:
    graph: Any
    inputs: Packed
    output: Tensor
    is_checked: bool = False


@dataclass
class _Shape:
    samplers: list[Sampler]
    capture: _Capture | None = None


class Graphed:
    """For one thread at a time. `state` gives whatever the function changes in place, in groups of like size."""

    def __init__(self, name: str, device: torch.device, state: Callable[[], State] = list) -> None:
        self.name, self.device, self._state = name, device, state
        self.packs, self.captures = True, device.type == "cuda" and os.environ.get(SWITCH) == "1"
        self.replays = 0
        self._shapes: OrderedDict[Hashable, _Shape] = OrderedDict()

    def __call__(
        self,
        function: Callable[..., Tensor],
        arguments: tuple[Any, ...],
        generator: Generators,
        key: Hashable = None,
        capture: bool = True,
    ) -> Tensor:
        """`function` of the tensors, or dictionaries of them, on the device. It may `draw` from `generator`.

        Calls with the same `key` and shapes must do the same operations.
        """
        given, tree = tree_flatten(arguments)

        def run(tensors: Sequence[Tensor]) -> Tensor:
            on_device = tree_unflatten(list(tensors[: len(given)]), tree)
            return with_draws(partial(function, *on_device), tensors[len(given) :])

        if not self.packs:
            return run(self._plainly(given))
        names = tuple(map(_names, arguments))
        key = key, names, tuple((values.shape, values.dtype, values.is_cpu) for values in given)
        if not (shape := self._shapes.get(key)):
            return self._first(run, given, generator, key)
        self._shapes.move_to_end(key)
        tensors = [*given, *(sampler(generator=generator) for sampler in shape.samplers)]
        if not (capture and self.captures):
            return run(Packed(tensors, self.device).tensors)
        if not shape.capture:
            return self._capture(run, tensors, shape)
        if not shape.capture.is_checked:
            return self._check(run, tensors, shape.capture)
        self.replays += 1
        return _replay(shape.capture, tensors)

    def _first(self, run: Run, given: list[Tensor], generator: Generators, key: Hashable) -> Tensor:
        uploaded = self._plainly(given)
        try:
            packed = Packed(given, self.device).tensors
            fault = "" if all(map(partial(is_close, tolerance=0), packed, uploaded)) else "its inputs arrive changed"
        except RuntimeError as error:
            fault = gist(error)
        result, samplers = note_draws(partial(run, uploaded), generator)
        if fault or samplers is None:
            self.packs = False
            self._step_aside(fault or "it draws random numbers by other means than diffpolicy.utils.random.draw")
        else:
            self._shapes[key] = _Shape(samplers)
            if len(self._shapes) > MAX_SHAPES:
                self._shapes.popitem(last=False)
        return result

    def _capture(self, run: Run, tensors: list[Tensor], shape: _Shape) -> Tensor:
        inputs = Packed(tensors, self.device)
        with _capturing, _on_side_stream(self.device) as stream:
            # A capture that CUDA itself breaks off may leave PyTorch's allocator and generator unusable.
            with synchronisations() as places:
                result = run(inputs.tensors).clone()
            if places:
                self._step_aside(f"{places[0]} waits for the GPU")
                return result
            try:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    output = run(inputs.tensors)
                shape.capture = _Capture(graph, inputs, output)
            except Exception as error:  # the same code has just run, so it is the capture that failed
                self._step_aside(gist(error))
        return result

    def _check(self, run: Run, tensors: list[Tensor], capture: _Capture) -> Tensor:
        """The plain run comes last, so that its result and its changes are the ones that stay."""
        state, fault = self._state(), ""
        before = _copied(state)
        try:
            replayed, after = _replay(capture, tensors), _copied(state)
        except RuntimeError as error:
            fault = gist(error)
        with torch.no_grad():
            for group, old in zip(state, before, strict=True):
                for values, old_values in zip(group, old, strict=True):
                    values.copy_(old_values)
        result = run(self._plainly(tensors))
        if not fault and is_close(replayed, result) and all(map(_changed_alike, before, after, self._state())):
            capture.is_checked = True
        else:
            self._step_aside(fault or "the graph's result differs")
        return result

    def _plainly(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [values.to(self.device) for values in tensors]

    def _step_aside(self, reason: str) -> None:
        if self.captures:
            warn(f"{self.name} runs without a CUDA graph, which is slower: {reason}. {SWITCH}=0 hides this.")
        elif self.device.type != "cuda":
            warn(f"{self.name} sends its inputs one by one, which is slower: {reason}.")
        self.captures = False
        for shape in self._shapes.values():
            shape.capture = None


@contextmanager
def synchronisations() -> Iterator[list[str]]:
    """Collects the file and line of each operation that makes this thread wait for a CUDA GPU."""
    places: list[str] = []
    thread, mode, show = threading.get_ident(), torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def note(message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
        if "synchronizing CUDA operation" not in str(message):
            show(message, category, file, line, *rest)
        elif threading.get_ident() == thread:
            places.append(f"{Path(file).name}:{line}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def is_close(values: Tensor, expected: Tensor, tolerance: float = RESULT_TOLERANCE) -> bool:
    """Within `tolerance` of the largest expected value, with NaN in the same places."""
    values, expected = values.cpu().double(), expected.cpu().double()
    largest = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    return values.shape == expected.shape and values.allclose(expected, 0, tolerance * largest, equal_nan=True)


def _names(argument: Any) -> Hashable:
    return tuple((name, _names(each)) for name, each in argument.items()) if isinstance(argument, dict) else None


def _replay(capture: _Capture, tensors: Sequence[Tensor]) -> Tensor:
    capture.inputs.fill(tensors)
    capture.graph.replay()
    return capture.output.clone()


def _copied(state: State) -> State:
    return [[values.detach().clone() for values in group] for group in state]


@torch.no_grad()
def _changed_alike(before: Sequence[Tensor], replayed: Sequence[Tensor], plain: Sequence[Tensor]) -> bool:
    def distance(others: Sequence[Tensor]) -> float:
        gaps = ((a.float() - b.float()).where(a != b, 0.0) for a, b in zip(others, plain, strict=False))
        return float(sum(gap.square().sum() for gap in gaps)) ** 0.5

    return len(before) == len(plain) and distance(replayed) <= STATE_TOLERANCE * distance(before)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[Any]:
    """A capture needs one. `torch.cuda.graph` would stay on it after a failure."""
    with torch.cuda.device(device):
        stream, current = _side_stream(device), torch.cuda.current_stream()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield stream
        finally:
            current.wait_stream(stream)


@cache
def _side_stream(device: torch.device) -> Any:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)
