"""Turns `Policy.forward` into an ONNX model. Axes: B batch, H horizon, A action."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, nn

from diffpolicy.deploy.export.graph import close_loop, name_values
from diffpolicy.deploy.export.interface import BATCH, NOISE, example_inputs, metadata, output_name
from diffpolicy.deploy.export.steps import Steps, steps_of
from diffpolicy.deploy.export.substitutes import ExactOperations, symbolic_len
from diffpolicy.policy import Policy
from diffpolicy.processes.process import Denoiser
from diffpolicy.utils.errors import require

OPSET = 18


class WholeSampler(nn.Module):
    """(*observations, noise) -> actions, with every sampling step in the trace."""

    def __init__(self, policy: Policy, keys: list[str]) -> None:
        super().__init__()
        self.policy, self.keys, self.operations = policy, keys, ExactOperations()

    def forward(self, *inputs: Tensor) -> Any:
        obs = dict(zip(self.keys, inputs, strict=True))
        noise = obs.pop(NOISE)

        def fresh_noise() -> Tensor:
            require(
                self.policy.process.noise_scale == 0,
                "This policy draws fresh noise as it samples, and the graph takes only the starting noise. "
                "Choose a deterministic sampler, or a noise scale of 0.",
            )
            return torch.zeros_like(noise)

        with self.operations:
            return self.policy(obs, noise, fresh_noise)


class OneStep(WholeSampler):
    """(*observations, noise, x, row, last) -> (x after the step in `row`, the actions for the sample `last`).

    Tracing takes seconds a step, so the loop is cut open here, and `close_loop` joins its ends in the graph.
    """

    def __init__(self, policy: Policy, keys: list[str], steps: Steps) -> None:
        super().__init__(copy.copy(policy), keys)
        self.steps = steps

    def forward(self, *inputs: Tensor) -> Any:
        *given, x, row, last = inputs
        advanced = []

        def sample(
            denoiser: Denoiser, cond: Tensor, noise: Tensor, fresh_noise: Callable[[], Tensor], limit: Tensor, *_: Any
        ) -> Tensor:
            advanced.append(self.steps.advance(x, denoiser(x, row[0], cond), row[1:], limit))
            return last

        self.policy.process = SimpleNamespace(sample=sample)  # type: ignore[assignment]
        actions = super().forward(*given)
        return advanced[0], actions


def to_onnx(policy: Policy) -> ir.Model:
    """The model of a policy on the CPU whose sampler draws no fresh noise."""
    examples = {key: torch.from_numpy(values) for key, values in example_inputs(policy, 2).items()}
    inputs, steps = list(examples.values()), steps_of(policy.process)
    module = OneStep(policy, list(examples), steps) if steps else WholeSampler(policy, list(examples))
    if steps:
        inputs += [examples[NOISE].clone(), steps.table[0], examples[NOISE].clone()]
    batched = tuple({0: torch.export.Dim.DYNAMIC} if values.ndim > 1 else None for values in inputs)

    with torch.enable_grad(), symbolic_len(policy), _quiet():  # without gradients, denoisers would sample in place
        module.eval()(*inputs)
        program = torch.export.export(module, tuple(inputs), dynamic_shapes=(batched,), strict=False)
        exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, optimize=True, verbose=False)
    assert exported is not None
    model = exported.model
    if steps:
        close_loop(model.graph, steps.table.numpy())
    name_values(model.graph, [*examples, output_name(policy)], BATCH)
    model.producer_name, model.producer_version = "diffpolicy", None
    model.metadata_props.clear()
    model.metadata_props.update(metadata(policy))
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that are not needed."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
