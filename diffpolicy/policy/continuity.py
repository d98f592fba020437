"""Joins a chunk to the commands before it. Axes: B batch, T observation steps, K future steps, A action.

A chunk sets off as the previous commands were going, and merges into the network's plan. The network itself never
sees those commands: one that does learns to coast on them and ignore the world.
"""

import math

import torch
from torch import Tensor, nn

from diffpolicy.data.windows import Observations
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.errors import require


class Continuity(nn.Module):
    """It has no weights, so its settings can change after training. Other columns than its own pass through."""

    is_joined: Tensor
    turn: Tensor
    middle: Tensor
    coasting: Tensor
    smoother: Tensor
    merged: Tensor
    unsettled: Tensor

    def __init__(self, spec: PolicySpec, future_steps: int) -> None:
        super().__init__()
        settings, history = spec.continuity, spec.policy.n_obs_steps
        self.columns = {each.action: each for each in settings.columns}
        require(history > 1, "continuity needs policy.n_obs_steps of 2 or more. Raise it, or set continuity.steps=0.")
        momentum, wraps = torch.zeros(spec.action_dim, history - 1), torch.zeros(spec.action_dim, 2)
        for column, each in self.columns.items():
            require(column < spec.action_dim, f"continuity.columns: the action has no column {column}.")
            require(
                not each.state or each.state[1] < math.prod(spec.vectors.get(each.state[0], (0,))),
                f"continuity.columns: the policy does not observe {each.state}.",
            )
            newest = each.momentum[1 - history :]
            momentum[column, history - 1 - len(newest) :] = torch.tensor(newest)
            wraps[column] = torch.tensor(each.wrap or (0, 0))
        steps = torch.arange(1.0, future_steps + 1)[:, None]
        share = (steps / settings.steps).clamp(max=1)
        constants = {
            "is_joined": torch.tensor([column in self.columns for column in range(spec.action_dim)]),
            "turn": wraps[:, 0].clone(),
            "middle": wraps[:, 1].clone(),
            "coasting": coasting_weights(momentum, future_steps),
            "smoother": _smoother(1 + future_steps, settings.smoothing),
            "merged": share * share * (3 - 2 * share),
            "unsettled": torch.exp(-steps / settings.settle_steps),
        }
        for name, values in constants.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, plan: Tensor, previous: Tensor, obs: Observations, committed: Tensor | None = None) -> Tensor:
        """`plan` (B,1+K,A) starts with its own guess of the last command. Returns the chunk (B,K,A).

        `previous` (B,T,A) has the commands sent before each of `obs`, and NaN where none is known. The chunk starts
        with the `committed` ones (B,N,A), and goes on from those.
        """
        known = ~previous.isnan()
        previous = previous.where(known, self._holding(obs, plan[:, :1].expand_as(previous)))
        done = 0 if committed is None else committed.shape[1]
        if committed is not None:
            previous = torch.cat([previous, committed], dim=1)[:, done:]
            known = torch.cat([known, torch.ones_like(committed, dtype=torch.bool)], dim=1)[:, done:]
        last, steps = previous[:, -1:], plan.shape[1] - 1 - done
        # The step from a stand-in to a real command is no velocity.
        changes = self._shortest(previous[:, 1:] - previous[:, :-1]) * (known[:, 1:] == known[:, :-1])
        coast = (changes[..., None] * self.coasting[..., :steps]).sum(1).mT
        path = torch.cat([plan[:, :1] - last, plan[:, 1:] - plan[:, :-1]], dim=1)
        offsets = (self.smoother @ self._shortest(path).cumsum(1))[:, done:]
        offsets = offsets[:, 1:] - offsets[:, :1] * self.unsettled[:steps]
        joined, future = last + coast + self.merged[:steps] * (offsets - coast), plan[:, 1 + done :]
        joined = (self.middle + self._shortest(joined - self.middle)).where(self.is_joined, future)
        return joined if committed is None else torch.cat([committed, joined], dim=1)

    def _holding(self, obs: Observations, guess: Tensor) -> Tensor:
        """(B,T,A): the commands that would keep the robot where it is. `guess` serves for columns with no joint."""
        columns = list(guess.unbind(-1))
        for column, each in self.columns.items():
            if each.state:
                values = obs[each.state[0]]
                columns[column] = values.reshape(*values.shape[:2], -1)[..., each.state[1]] * each.gain + each.offset
        return torch.stack(columns, dim=-1)

    def _shortest(self, changes: Tensor) -> Tensor:
        """Angles go the short way round."""
        return changes - self.turn * (changes / self.turn.where(self.turn > 0, 1.0)).round()


def coasting_weights(momentum: Tensor, steps: int) -> Tensor:
    """(A,M) -> (M,A,steps): how far each of the last M changes, oldest first, carries a command.

    Each new change is the sum of the M before it, weighted by `momentum`.
    """
    order = momentum.shape[1]
    changes = list(torch.eye(order)[:, :, None].expand(-1, -1, len(momentum)))
    for _ in range(steps):
        changes.append((torch.stack(changes[-order:], dim=-1) * momentum).sum(-1))
    return torch.stack(changes[order:], dim=-1).cumsum(-1)


def _smoother(length: int, steps: float) -> Tensor:
    """A Whittaker smoother, which keeps straight lines and flattens wiggles shorter than about `steps`."""
    identity = torch.eye(length, dtype=torch.float64)
    bends = identity.diff(n=2, dim=0)
    return torch.linalg.inv(identity + steps**4 * bends.T @ bends).float()
