"""Edits to a traced graph."""

from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
from onnxscript import ir

FLOAT, INT64, BOOL = (ir.TensorType(kind) for kind in (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL))


def close_loop(graph: ir.Graph, table: np.ndarray) -> None:
    """Turn (..., noise, x, row, last) -> (next x, actions) into (..., noise) -> actions, by a Loop over `table`.

    Only what depends on `x` or `row` moves into the loop, so the observations are encoded once, before it.
    """
    noise, x, row, last = graph.inputs[-4:]
    next_x, actions = graph.outputs
    for node, index in [*x.uses(), *last.uses()]:
        if node.op_type == "Shape":  # the exporter reads the batch size off whichever input it likes
            node.replace_input_with(index, noise)
    repeated, after = _dependents(graph, [x, row]), _dependents(graph, [last])
    for _ in range(3):
        graph.inputs.pop()
    graph.outputs.pop(0)

    step, going = ir.Value(type=INT64, shape=ir.Shape([])), ir.Value(type=BOOL, shape=ir.Shape([]))
    constants = [_constant(np.array(len(table), np.int64)), _constant(np.array(True)), _constant(table)]
    steps, true, rows = (node.outputs[0] for node in constants)
    look_up, go_on = ir.Node("", "Gather", [rows, step]), ir.Node("", "Identity", [going])
    go_on.outputs[0].type, go_on.outputs[0].shape = BOOL, ir.Shape([])
    graph.remove([*repeated, *after])
    body = ir.Graph([step, going, x], [go_on.outputs[0], next_x], nodes=[look_up, go_on, *repeated], name="step")
    loop = ir.Node("", "Loop", [steps, true, noise], [ir.AttrGraph("body", body)])
    graph.extend([*constants, loop, *after])
    for old, new in ((row, look_up.outputs[0]), (last, loop.outputs[0])):
        new.type, new.shape = FLOAT, old.shape
        ir.convenience.replace_all_uses_with(old, new)
    assert list(graph.outputs) == [actions]


def name_values(graph: ir.Graph, names: Sequence[str], batch: str) -> None:
    """Name the inputs, the outputs and their first axis. Give the rest numbers, which cannot clash with a key.

    The exporter's notes go too: they hold the paths of the machine that it ran on.
    """
    fresh = (name for number in count() if (name := f"v{number}") not in names)
    weights = list(graph.initializers.values())
    graph.initializers.clear()
    graph.metadata_props.clear()
    inner = [*weights]
    for number, node in enumerate(ir.traversal.RecursiveGraphIterator(graph)):
        node.name, node.doc_string = f"{node.op_type}_{number}", None
        node.metadata_props.clear()
        inner += [*node.outputs, *(node.attributes["body"].as_graph().inputs if node.op_type == "Loop" else ())]
    public = [*graph.inputs, *graph.outputs]
    symbols = {value.shape[0] for value in public if value.shape}
    for value in (*inner, *public):
        value.name = next(fresh) if value.name != "" else ""  # an empty name is an output left out
        value.metadata_props.clear()
        if value.shape is not None:
            value.shape = ir.Shape([n if isinstance(n, int) else batch if n in symbols else None for n in value.shape])
    for value, name in zip(public, names, strict=True):
        value.name = name
    for value in weights:
        graph.register_initializer(value)


def _dependents(graph: ir.Graph, sources: Iterable[ir.Value]) -> list[ir.Node]:
    reached, nodes = set(sources), []
    for node in graph:
        if reached.intersection(node.inputs):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def _constant(values: np.ndarray) -> ir.Node:
    return ir.Node("", "Constant", [], [ir.AttrTensor("value", ir.tensor(values))])
