"""Runs a whole network of fused blocks, forward or backward, for the price of one call from Python.

The network is traced once, with a `Value` in place of each tensor. That gives a table of the kernel's calls, in which
each address is `fixed + batch * per_row + the start of a buffer`.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count
from math import prod
from typing import Any

import torch
from torch import Tensor

from diffpolicy.core.fused.memo import Memo
from diffpolicy.core.fused.native import (
    Call,
    Layer,
    addresses,
    kernel,
    packed_weight,
    refuse_second_derivative,
    suits_kernel,
)

FIELDS = [field[0] for field in Call._fields_]
NOWHERE, WORKSPACE, OUTPUT, GRADIENTS, FIRST_INPUT = range(5)  # the buffers
Place = tuple[int, int, int]  # fixed, per row, buffer


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor of one row while a `Program` is traced."""

    program: "Program"
    shape: tuple[int, ...]
    buffer: int = WORKSPACE
    start: int = 0
    stride: int = 0

    def split(self, sizes: Sequence[int], dim: int) -> list["Value"]:
        """Of an input (1,C), into parts that each serve one block as its FiLM."""
        starts = accumulate(sizes, initial=0)
        return [
            replace(self, shape=(1, n), start=i, stride=self.shape[dim]) for n, i in zip(sizes, starts, strict=False)
        ]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any, options: Any = None) -> Any:
        """Only `torch.cat([first, second], dim=-1)`, which joins channels."""
        if function is not torch.cat or options != {"dim": -1}:
            return NotImplemented
        first, second = arguments[0]
        _, steps, channels = first.shape
        layer = Layer(steps_out=steps, channels_in=channels, channels_out=channels + second.shape[2])
        return first.program.add(layer, {"x": first, "residual": second}, {})


@dataclass
class Step:
    layer: Layer
    y: Value
    inputs: dict[str, Value]
    parameters: dict[str, Tensor]


def trace_block(layer: Layer, has_standard_norm: bool, x: Any, *tensors: Any) -> Any:
    """`run_block` for a `Value`. The kernel can only run a block that `has_standard_norm`."""
    *parameters, film, residual = tensors
    x.program.suits_kernel &= has_standard_norm
    named = dict(zip(("weight", "bias", "gain", "offset"), parameters, strict=True))
    return x.program.add(layer, {"x": x, "film": film, "residual": residual}, named)


class Program:
    """`function` must do nothing with its inputs, of one row's `shapes`, but `FusedConv1d` and `torch.cat`."""

    def __init__(self, function: Callable[..., Any], shapes: Sequence[Sequence[int]]) -> None:
        self.suits_kernel, self._shapes = True, shapes
        self._steps: list[Step] = []
        self._output = function(*(Value(self, (1, *shape), FIRST_INPUT + i) for i, shape in enumerate(shapes)))
        self.parameters = [tensor for step in self._steps for tensor in step.parameters.values()]
        self.products = sum(s.layer.steps_out * s.parameters["weight"].numel() for s in self._steps if s.parameters)
        self._inference = Memo(self.parameters if self.suits_kernel else [])
        self._training, self._backward = self._for_training(), self._for_backward()

    def add(self, layer: Layer, inputs: dict[str, Any], parameters: dict[str, Any]) -> Value:
        inputs, parameters = ({k: v for k, v in given.items() if v is not None} for given in (inputs, parameters))
        tensors = tuple(parameters.values())
        self.suits_kernel &= suits_kernel(tensors, 0) and all(tensor.is_contiguous() for tensor in tensors)
        self._steps.append(Step(layer, Value(self, (1, layer.steps_out, layer.channels_out)), inputs, parameters))
        return self._steps[-1].y

    def __call__(self, *inputs: Tensor) -> Tensor:
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        return (
            _Run.apply(self, len(inputs), *inputs, *self.parameters)
            if torch.is_grad_enabled()
            else self.bind(*inputs)()
        )

    def bind(self, *inputs: Tensor) -> Callable[[], Tensor]:
        """Without gradients, on whatever the contiguous `inputs` then hold. Each run overwrites the last."""
        self._check(inputs)
        y, table = self._new_output(inputs[0]), self._inference.get(None, self._for_inference)
        workspace = y.new_empty(len(y) * table.workspace)
        calls, memory = table.calls(len(y), workspace, y, None, *inputs), (table, workspace, inputs)

        def run(memory: object = memory) -> Tensor:
            kernel().forward(calls.data_ptr(), len(self._steps))
            return y

        return run

    def _check(self, inputs: Sequence[Tensor]) -> None:
        """The kernel trusts these."""
        given = [(tensor.shape, tensor.dtype, tensor.is_cpu and tensor.is_contiguous()) for tensor in inputs]
        if given != [((len(inputs[0]), *shape), torch.float32, True) for shape in self._shapes]:
            raise ValueError(f"The network takes float32 batches of one size, with rows {self._shapes}; got {given}.")

    def _new_output(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), *self._output.shape[1:])

    def _for_inference(self) -> "Table":
        starts, size = self._shared_places()
        packed = [packed_weight(s.layer, s.parameters["weight"]) if s.parameters else None for s in self._steps]
        rows = [
            self._row(step, starts) | {"packed": _fixed(address or 0)}
            for step, address in zip(self._steps, addresses(*packed), strict=True)
        ]
        return Table(rows, size, packed)

    def _for_training(self) -> "Table":
        """Every value is kept, and each norm's statistics after it."""
        starts, rows, size = {}, [], 0
        for step in self._steps:
            starts[step.y], layer, length = size, step.layer, _size(step.y)
            rows.append(self._row(step, starts))
            size += length
            if layer.groups:
                rows[-1] |= {"standard": (0, 4 * size, WORKSPACE), "inverse_std": (0, 4 * (size + length), WORKSPACE)}
                size += length + _whole_lines(layer.steps_out // layer.steps_per_norm * layer.channels_out)
        return Table(rows, size)

    def _for_backward(self) -> "Table":
        """The same calls, with the place of each tensor's gradient in place of its own."""
        starts, size = self._shared_places()
        offsets = accumulate((4 * tensor.numel() for tensor in self.parameters), initial=0)
        rows = [
            self._row(step, starts) | {name: (next(offsets), 0, GRADIENTS) for name in step.parameters}
            for step in self._steps
        ]
        written: set[Value] = set()
        for step, row in zip(reversed(self._steps), reversed(rows), strict=True):
            for name in ("residual", "x"):  # in the kernel's order
                if value := step.inputs.get(name):
                    row[f"adds_to_{name}"] = _fixed(value in written)
                    written.add(value)
        return Table(rows, size)

    def _shared_places(self) -> tuple[dict[Value, int], int]:
        """Values that are never needed together share memory, which then stays in the cache."""
        last_use = {value: number for number, step in enumerate(self._steps) for value in step.inputs.values()}
        size, starts = max(_size(step.y) for step in self._steps), dict[Value, int]()
        for number, step in enumerate(self._steps):
            taken = {start for value, start in starts.items() if last_use[value] >= number}
            starts[step.y] = next(start for start in count(0, size) if start not in taken)
        return starts, max(starts.values()) + size

    def _row(self, step: Step, starts: dict[Value, int]) -> dict[str, Place]:
        row = {"layer": _fixed(ctypes.addressof(step.layer)), "batch": (0, 1, NOWHERE)}
        row |= {name: _fixed(tensor.data_ptr()) for name, tensor in step.parameters.items()}
        for name, value in (step.inputs | {"y": step.y}).items():
            row[name] = (
                (0, 0, OUTPUT) if value is self._output else (4 * value.start, 4 * starts.get(value, 0), value.buffer)
            )
        return row | ({"film_stride": _fixed(film.stride)} if (film := step.inputs.get("film")) else {})


class Table:
    """Calls to the kernel. `workspace` counts the floats that they need for each row of the batch."""

    def __init__(self, rows: list[dict[str, Place]], workspace: int, memory: object = None) -> None:
        places = [row.get(field, _fixed(0)) for row in rows for field in FIELDS]
        self._fixed, self._per_row, self._buffers = torch.tensor(places, device="cpu").T.contiguous()
        self.workspace, self._memory = workspace, memory

    def calls(self, batch: int, *buffers: Tensor | None) -> Tensor:
        starts = self._fixed.new_tensor([0, *(address or 0 for address in addresses(*buffers))])
        return starts.take(self._buffers).add_(self._fixed).add_(self._per_row, alpha=batch)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, inputs: int, *tensors: Tensor) -> Tensor:
        program._check(tensors[:inputs])
        y, table = program._new_output(tensors[0]), program._training
        workspace = y.new_empty(len(y) * table.workspace)
        calls = table.calls(len(y), workspace, y, None, *tensors[:inputs])
        kernel().forward(calls.data_ptr(), len(program._steps))
        ctx.program, ctx.inputs = program, inputs
        ctx.save_for_backward(workspace, *tensors)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        program, (workspace, *tensors), dy = ctx.program, ctx.saved_tensors, dy.contiguous()
        inputs, sizes = [t.contiguous() for t in tensors[: ctx.inputs]], [t.numel() for t in program.parameters]
        dinputs, dparameters = [torch.empty_like(tensor) for tensor in inputs], dy.new_empty(sum(sizes))
        dworkspace = dy.new_empty(len(dy) * program._backward.workspace)
        calls = program._training.calls(len(dy), workspace, None, None, *inputs)
        gradients = program._backward.calls(len(dy), dworkspace, dy, dparameters, *dinputs)
        kernel().backward(calls.data_ptr(), gradients.data_ptr(), len(program._steps))
        parts = zip(dparameters.split_with_sizes(sizes), program.parameters, strict=True)
        return None, None, *dinputs, *(part if part.ndim == like.ndim else part.view_as(like) for part, like in parts)


def _fixed(number: int) -> Place:
    return int(number), 0, NOWHERE


def _size(value: Value) -> int:
    return _whole_lines(prod(value.shape))


def _whole_lines(floats: int) -> int:
    return -(-floats // 16) * 16
