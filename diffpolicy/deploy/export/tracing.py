"""Turns a policy into an ONNX model, with stand-ins for the operations that torch would export wrongly."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from onnxscript import ir
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.overrides import TorchFunctionMode

from diffpolicy.deploy.export.graph import close_loop, name_values
from diffpolicy.deploy.export.interface import BATCH, NOISE, example_inputs, metadata, output_name, with_aliases
from diffpolicy.policy import Policy
from diffpolicy.processes import Process
from diffpolicy.processes.diffusion import Diffusion, Update
from diffpolicy.processes.flow import FlowMatching
from diffpolicy.utils.errors import UserError, require

OPSET = 18
MIN_TORCH = "2.13"  # that exports are tested with; 2.6 fails


class Steps(NamedTuple):
    """Sampling as one step that repeats, with whatever differs between steps in a row of a table."""

    table: Tensor
    """(steps, 1 + K): each step's timestep, then its K weights."""
    advance: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """The sample, the denoiser's prediction, K weights and the normalised actions' limit -> the next sample."""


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


def to_onnx(policy: Policy, dataset_keys: bool) -> ir.Model:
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


def steps_of(process: Process) -> Steps | None:
    """Without fresh noise. None for a process from elsewhere, whose `sample` must be traced from end to end."""
    if type(process) is FlowMatching:
        table = torch.tensor(process.timesteps())[:, None]
        return Steps(table, lambda x, velocity, weights, limit: process.advance(x, velocity))
    if type(process) is Diffusion:
        timesteps, updates = process.schedule()

        def advance(x: Tensor, prediction: Tensor, weights: Any, limit: Tensor) -> Tensor:
            return process.advance(x, prediction, Update(*weights), process.bounds(limit))

        return Steps(torch.tensor([(time, *update) for time, update in zip(timesteps, updates, strict=True)]), advance)
    return None


class ExactOperations(TorchFunctionMode):
    """Run the model once on real tensors in this mode, which works out the constants, before tracing it in it."""

    def __init__(self) -> None:
        super().__init__()
        self._filters: dict[tuple[str, int, int], Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is interpolate and kwargs.get("antialias") and kwargs.get("size") and not kwargs.get("align_corners"):
            return self._resize(args[0], kwargs["size"], kwargs["mode"])
        if func in (torch.atan2, torch.arctan2, Tensor.atan2, Tensor.arctan2):
            return _atan2(*args, **kwargs)
        if func is Tensor.unflatten:  # strict export cannot follow the method from inside a mode
            return torch.unflatten(*args, **kwargs)
        return func(*args, **kwargs)

    def _resize(self, images: Tensor, size: int | Sequence[int], mode: str) -> Tensor:
        """Two matrix products with torch's own filter weights, since exporters and runtimes differ on antialiasing."""
        height, width = (size, size) if isinstance(size, int) else size
        rows, columns = self._filter(mode, images.shape[-2], height), self._filter(mode, images.shape[-1], width)
        return rows.T.to(images.dtype) @ (images @ columns.to(images.dtype))

    def _filter(self, mode: str, old: int, new: int) -> Tensor:
        """(old, new): each pixel's share in each resized one."""
        if (mode, old, new) not in self._filters:
            pixels = torch.eye(old)[None, None]
            self._filters[mode, old, new] = interpolate(pixels, (old, new), mode=mode, antialias=True)[0, 0]
        return self._filters[mode, old, new]


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's own gives -pi for an exact half turn, where torch gives pi."""
    angle = torch.where((x == 0) & (y == 0), 0.0, torch.atan(y / x))
    return torch.where(_has_minus(x), torch.where(_has_minus(y), angle - torch.pi, angle + torch.pi), angle)


def _has_minus(values: Tensor) -> Tensor:
    return (values < 0) | (values.reciprocal() < 0)  # the second is for -0.0
