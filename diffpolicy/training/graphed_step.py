"""A whole training step, from the transforms to the EMA, as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from diffpolicy.data.windows import Batch
from diffpolicy.policy import Policy
from diffpolicy.training.ema import Ema
from diffpolicy.training.optimizer import Optimizer
from diffpolicy.utils.graphs import Graphed, State

MAX_PARAMETERS = 30_000_000  # larger networks keep a GPU busy by themselves, and a graph would only hold memory


class GraphedStep:
    def __init__(self, policy: Policy, optimizer: Optimizer, ema: Ema) -> None:
        self._policy, self._optimizer, self._ema = policy, optimizer, ema
        self.graphed = Graphed("The training step", policy.device, self._state)

    @staticmethod
    def suits(policy: Policy, optimizer: Optimizer) -> bool:
        """Loss scaling decides on the host whether to skip a step."""
        return sum(each.numel() for each in policy.parameters()) <= MAX_PARAMETERS and not optimizer.scaler.is_enabled()

    def __call__(self, update: Callable[..., Tensor], batch: Batch, generator: torch.Generator, step: int) -> Tensor:
        """The rates are tensors before the capture too, so that a resumed run's first steps round like the others."""

        def run(fields: dict, rates: Tensor) -> Tensor:
            for part in self._optimizer.parts.values():  # fused AdamW is the same either way, but checks the flag
                part.param_groups[0]["capturable"] = torch.cuda.is_current_stream_capturing()
            return update(Batch(**fields), generator, step, *rates)

        rates = torch.tensor([self._optimizer.schedule(step), 1 - self._ema.decay(step)])
        return self.graphed(run, (vars(batch), rates), generator)

    def _state(self) -> State:
        groups: dict[object, list[Tensor]] = {}
        for name, part in self._optimizer.parts.items():
            groups[name] = part.param_groups[0]["params"]
            for moments in part.state.values():
                for moment, values in moments.items():
                    groups.setdefault((name, moment), []).append(values)
        live, averaged = self._policy, self._ema.policy
        return [*groups.values(), [*averaged.parameters()], [*live.buffers(), *averaged.buffers()]]
