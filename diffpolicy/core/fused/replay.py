"""Runs a stack of fused blocks again and again for the price of one call from Python."""

from collections.abc import Callable

import torch
from torch import Tensor

from diffpolicy.core.fused.native import Tape, active_tape


def replayable(function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Record the kernel's work during the first call of `function`, and repeat only that on later calls.

    `function` must do nothing with tensors but pass them through `FusedConv1d` and `join_channels`. Give
    it new inputs by writing into the contiguous tensors that it reads; each call overwrites the last
    result. If any block ran outside the kernel, or with gradients, `function` is simply called each time.
    """
    tape, result = Tape(), None

    def call() -> Tensor:
        nonlocal result
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or not tape.is_complete:
            return function()
        if result is not None:
            tape.play()
            return result
        token = active_tape.set(tape)
        try:
            result = function()
        finally:
            active_tape.reset(token)
        return result

    return call


def join_channels(first: Tensor, second: Tensor) -> Tensor:
    """`torch.cat` of two contiguous (B,T,C) tensors along C, in a form that can be replayed."""
    joined = torch.cat([first, second], dim=-1)
    if not torch.compiler.is_compiling() and (tape := active_tape.get()) and tape.is_complete:
        tape.add_join(first, second, joined)
    return joined
