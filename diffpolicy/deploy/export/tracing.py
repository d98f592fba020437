"""Turns a policy into an ONNX model."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from onnxscript import ir
from torch import Tensor, nn

from diffpolicy.deploy.export.graph import close_loop, name_values
from diffpolicy.deploy.export.interface import BATCH, NOISE, example_inputs, metadata, output_name, with_aliases
from diffpolicy.deploy.export.steps import Steps, steps_of
from diffpolicy.deploy.export.substitutes import ExactOperations
from diffpolicy.policy import Policy
from diffpolicy.utils.errors import UserError, require

OPSET = 18
MIN_TORCH = "2.13"  # that exports are tested with; 2.6 fails


class Sampler(nn.Module):
    """What is traced: (obs, noise, ()) -> actions, through every sampling step.

    That takes seconds a step, so given `steps` the loop is cut open, for `close_loop` to join its ends in the graph:
    (obs, noise, (x, row, last)) -> (x after the step in `row`, the actions for the sample `last`).
    """

    def __init__(self, policy: Policy, steps: Steps | None) -> None:
        super().__init__()
        self.policy, self.steps, self.operations = policy, steps, ExactOperations()

    def forward(self, obs: dict[str, Tensor], noise: Tensor, loop: Sequence[Tensor]) -> Tensor | tuple[Tensor, Tensor]:
        policy, obs = self.policy, with_aliases(self.policy, obs)
        with self.operations:
            encoded = policy.encode_obs(policy.preprocessor.prepare(policy.seen_steps(obs)))
            if not self.steps:
                sample = policy.sample(encoded, noise, partial(self._no_fresh_noise, noise))
                return policy.decode(sample, encoded, policy.n_action_steps)
            x, row, last = loop
            prediction = policy.denoiser(x, row[0], encoded.cond)
            advanced = self.steps.advance(x, prediction, row[1:], policy.action_normalizer.limit)
            return advanced, policy.decode(last, encoded, policy.n_action_steps)

    def _no_fresh_noise(self, noise: Tensor) -> Tensor:
        require(
            self.policy.process.noise_scale == 0,
            "This policy draws fresh noise as it samples, and the graph takes only the starting noise. "
            "Choose a deterministic sampler, or a noise scale of 0.",
        )
        return torch.zeros_like(noise)


def to_onnx(policy: Policy, dataset_keys: bool = False) -> ir.Model:
    """The model of a policy on the CPU whose sampler draws no fresh noise."""
    obs = {key: torch.from_numpy(values) for key, values in example_inputs(policy, 2, dataset_keys).items()}
    noise, steps = obs.pop(NOISE), None if policy.sampler else steps_of(policy.process)  # a loop has one sample a row
    loop = (noise.clone(), steps.table[0], noise.clone()) if steps else ()
    with torch.enable_grad(), _quiet():  # without gradients, denoisers would sample in place
        program = _trace(Sampler(policy, steps).eval(), obs, noise, loop)
        exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, optimize=True, verbose=False)
    assert exported is not None
    model = exported.model
    if steps:
        close_loop(model.graph, steps.table.numpy())
    name_values(model.graph, [*obs, NOISE, output_name(policy)], BATCH)
    model.producer_name, model.producer_version = "diffpolicy", None
    model.metadata_props.clear()
    model.metadata_props.update(metadata(policy, dataset_keys))
    return model


def _trace(
    sampler: Sampler, obs: dict[str, Tensor], noise: Tensor, loop: Sequence[Tensor]
) -> torch.export.ExportedProgram:
    """With a free batch size. If the code would fix it, torch raises instead."""
    inputs, batched = (obs, noise, loop), {0: torch.export.Dim.DYNAMIC}
    shapes = (dict.fromkeys(obs, batched), batched, (batched, None, batched) if loop else ())
    sampler(*inputs)  # for ExactOperations to work out its constants
    trace = partial(torch.export.export, sampler, inputs, dynamic_shapes=shapes)
    try:
        return trace(strict=False)
    except (RuntimeError, ValueError) as error:
        require(torch.__version__ >= MIN_TORCH, f"Exporting failed. Run: pip install 'torch>={MIN_TORCH}'")
        if "specialized" not in str(error):
            raise
    try:
        return trace(strict=True)  # slower, and follows less of Python, but it keeps len(tensor) symbolic
    except (RuntimeError, ValueError) as error:
        raise UserError(
            "One of this policy's components turns the batch size into a Python int, so the graph would work for one "
            "batch size alone. In it, write x.shape[0] instead of len(x) or int(x.shape[0]), and do not loop over rows."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that are not needed."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
