"""The only use of `torch.compile`: a training step's augmentation and networks, and a whole chunk, a graph each.

Random numbers are drawn outside them all, on the CPU, so that a seed gives the same results with and without them.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from diffpolicy.data.windows import Observations
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import gist, require
from diffpolicy.utils.random import CPU, BatchRandom
from diffpolicy.utils.transfers import upload

WARM_UPS = 3  # the first call compiles, and CUDA graphs are captured on the next ones
TRACES_WHOLE = torch.__version__ >= "2.11"  # 2.6 cuts the graphs up or fails, and those between are untried
Function = Callable[..., Any]
Draw = Callable[[BatchRandom], Tensor]


def compiled(function: Function, captures: bool, fuses: bool = True) -> Function:
    """If it `captures` CUDA graphs, each step overwrites the last one's results. A plugin may break the graph.

    Capturing takes seconds, and is most of a small network's gain. Fusing generates kernels, which takes a minute.
    """
    torch._dynamo.config.optimize_ddp = False  # which would cut the graph at each bucket of gradients
    if not fuses:
        return _or_plain(torch.compile(function, dynamic=False, backend="cudagraphs"), function)
    return torch.compile(function, dynamic=False, mode="reduce-overhead" if captures else None)


def _or_plain(captured: Function, plain: Function) -> Function:
    """Capturing is a default, so a part of a step that this release of PyTorch cannot trace must still train."""

    def call(*arguments: Any) -> Any:
        nonlocal captured
        try:
            return captured(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning(f"Part of the step will run more slowly, without a CUDA graph. Tracing failed: {gist(error)}")
            captured = plain
            return plain(*arguments)

    return call


def are_built_in(parts: Iterable[object]) -> bool:
    return {type(each).__module__.partition(".")[0] for each in parts} <= {"diffpolicy", "torch"}


def compile_training(policy: Any, captures: bool, fuses: bool) -> None:
    """In place, so copy the policy first."""
    build = partial(compiled, captures=captures, fuses=fuses)
    vars(policy)["denoising_loss"] = build(policy.denoising_loss)
    if are_built_in(policy.spec.modalities.values()):  # a plugin may draw from the generator itself
        vars(policy)["augmented"] = _CompiledAugmentation(policy.augmented, build)
    for objective in policy.objectives.values():
        if objective.compiles:
            vars(objective)["loss"] = build(objective.loss)


@dataclass(frozen=True)
class _Noted(BatchRandom):
    """Notes what is drawn from it."""

    draws: list[Draw] = field(default_factory=list)

    def rand(self, *shape: int) -> Tensor:
        self.draws.append(lambda random: random.rand(*shape))
        return super().rand(*shape)

    def randint(self, high: int) -> Tensor:
        self.draws.append(lambda random: random.randint(high))
        return super().randint(high)


class _Drawn:
    """Stands in for a `BatchRandom`, with its draws (B,N) side by side. Float32 holds their whole numbers exactly."""

    def __init__(self, values_BN: Tensor) -> None:
        self._left, self.device = values_BN, values_BN.device

    def rand(self, *shape: int) -> Tensor:
        size = torch.Size(shape).numel()
        taken, self._left = self._left[:, :size], self._left[:, size:]
        return taken.reshape(-1, *shape)

    def randint(self, high: int) -> Tensor:
        return self.rand().long()


class _CompiledAugmentation:
    """`Policy.augmented`. A plain run shows which numbers it draws, so that later they can be drawn ahead."""

    def __init__(self, augmented: Function, build: Callable[[Function], Function]) -> None:
        self._plain, self._compiled = augmented, build(lambda obs, drawn: augmented(obs, _Drawn(drawn)))
        self._draws: dict[tuple[str, ...], list[Draw]] = {}

    def __call__(self, obs: Observations, random: BatchRandom | None) -> tuple[Observations, Observations]:
        if random is None:
            return self._plain(obs, random)
        if (keys := tuple(obs)) not in self._draws:
            self._plain(obs, noted := _Noted(torch.Generator(), random.batch_size, random.rows, random.device))
            self._draws[keys] = noted.draws
        if not (drawn := [draw(replace(random, device=CPU)) for draw in self._draws[keys]]):
            return self._plain(obs, random)
        return self._compiled(obs, upload(torch.cat([x.reshape(len(x), -1).float() for x in drawn], 1), random.device))


class CompiledChunks:
    """`Policy.chunks` for the shapes given until `is_warm` is set. Others, and other threads, take the plain path.

    A chunk with nothing committed gets an empty mask, and a short one is cut, so neither needs a graph of its own.
    """

    def __init__(self, policy: Any) -> None:
        require(TRACES_WHOLE, f"policy.compile() needs PyTorch 2.11 or newer, not {torch.__version__}. Upgrade it.")
        self._plain, self.is_warm = partial(type(policy).chunks, policy), False
        self._thread = threading.current_thread()  # PyTorch keeps graphs by thread, and the buffers serve one call
        self._actions = torch.zeros(1, policy.horizon, policy.spec.action_dim)
        self._device, self._buffers = policy.device, dict[Any, list[Tensor]]()

        def chunks(obs: Any, streamed: Any, noise: Tensor, fresh: list[Tensor], *committed: Tensor) -> Tensor:
            return self._plain(obs, streamed, noise, fresh[::-1].pop, committed, None)

        self._compiled = compiled(chunks, captures=self._device.type == "cuda")

    def __call__(
        self,
        obs: Observations,
        streamed: Observations,
        noise: Tensor,
        fresh_noise: Callable[[], Tensor],
        committed: Sequence[Tensor],
        steps: int | None,
        nudges: Sequence[Any] = (),
    ) -> Tensor:
        obs = dict(sorted(obs.items()))
        given, layout = tree_flatten((obs, streamed, noise))
        shapes = *obs, *streamed, *((each.shape, each.dtype) for each in given)
        has_graph = threading.current_thread() is self._thread and (shapes in self._buffers or not self.is_warm)
        if any(nudges) or not has_graph:
            return self._plain(obs, streamed, noise, fresh_noise, committed, steps, nudges)
        if shapes not in self._buffers:
            drawn: list[Tensor] = []

            def draw() -> Tensor:
                drawn.append(noise)
                return noise.to(self._device)

            self._plain(obs, streamed, noise, draw, (), steps)
            # Other strides, or two arguments that share memory, would be compiled anew.
            likes = [*given, self._actions, noise, *drawn]  # the mask is as large as the noise
            self._buffers[shapes] = [torch.zeros(x.shape, dtype=x.dtype, device=self._device) for x in likes]
        buffers = self._buffers[shapes]
        actions, mask, *fresh = buffers[len(given) :]
        for buffer, values in (*zip(buffers, given, strict=False), *((each, fresh_noise()) for each in fresh)):
            buffer.copy_(values)
        if committed:
            actions.copy_(committed[0])
            mask.copy_(committed[1])
        else:
            mask.zero_()
        torch.compiler.cudagraph_mark_step_begin()
        return self._compiled(*layout.unflatten(buffers[: len(given)]), fresh, actions, mask)[:, :steps]
