"""Fits a critic: first the value of each state, by TD(λ), and then what each chunk did to that value.

Axes as in `experience`, and Z for the critic's inputs.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss

from diffpolicy.config.settings import OptimizerSettings
from diffpolicy.improvement.experience import Experience
from diffpolicy.improvement.samplers.critic import WIDTH, Critic, mlp
from diffpolicy.training.optimizer import Optimizer
from diffpolicy.utils.console import progress

OPTIMIZER = OptimizerSettings(lr=2e-3, muon_lr=0.01, weight_decay=0.1, warmup_steps=20, max_grad_norm=None)
BATCH_SIZE, TARGET_UPDATES = 256, 8
DISCOUNT_RATE = 4  # a reward at the end of the longest episode is worth e to the minus this at its start
LAMBDA, BACKUPS, VALUE_FLOOR = 0.8, 16, 0.03
SCORE_WORTH, SCORE_MARGIN = 0.5, 0.02  # a full score for ever, beside a success; and where a gap to it stops counting
GAVE_UP = 0.9  # a failure that is shorter than this share of the longest episode did not just run out of time
STATE_NOISE, NOISY_EPISODES, CHUNK_NOISE = (0.05, 0.15), 200, 0.02  # with more episodes than that, less noise
MIN_ENDINGS, RIDGE, TINY = 5, 1e-3, 1e-6


class Transitions:
    """From each frame to the one a chunk later."""

    def __init__(self, experience: Experience) -> None:
        frames, steps = torch.arange(len(experience.states)), experience.chunks.shape[1]
        ends, longest = experience.per_frame(experience.ends), int(experience.lengths.max())
        self.is_last = frames + steps > ends
        self.next = frames + steps * ~self.is_last
        self.succeeds = self.is_last & experience.per_frame(experience.successes)
        self.fails = self.is_last & ~self.succeeds & experience.per_frame(experience.lengths < GAVE_UP * longest)
        self.is_known = ~self.is_last | self.succeeds | self.fails
        self.discount = math.exp(-DISCOUNT_RATE * steps / longest)
        gap = 1 - experience.scores[(frames + steps - 1).minimum(ends)].clamp(0, 1)
        nearness = 1 - (1 + gap / SCORE_MARGIN).log() / math.log(1 + 1 / SCORE_MARGIN)  # the last bit is the hardest
        self.rewards = (1 - self.discount) * SCORE_WORTH * nearness

    def returns(self, values: Tensor, share: float = 0.0) -> Tensor:
        """(F,): λ-returns with λ = `share`. A success is worth 1, and running out of time what its state is worth."""
        returns = values
        for _ in range(BACKUPS if share else 1):
            later = values.lerp(returns, share)[self.next].where(~self.fails, 0.0)
            returns = (self.rewards + self.discount * later).where(~self.succeeds, 1.0)
        return returns


class Learner(nn.Module):
    """A critic on the CPU, with the networks that only its training needs."""

    def __init__(self, critic: Critic) -> None:
        super().__init__()
        inputs = len(critic.center)
        self.critic = critic.requires_grad_()
        self.value = nn.Sequential(mlp(inputs), nn.Linear(WIDTH, 1), nn.Flatten(0))
        self.dynamics = nn.Linear(WIDTH, inputs)

    def fit_statistics(self, experience: Experience) -> None:
        """Once, since the weights depend on them."""
        critic, ends = self.critic, experience.ends
        newest, changes = experience.states.tensor_split([critic.newest], dim=1)
        best = ends[(experience.successes + experience.scores[ends]).argsort(descending=True, stable=True)]
        endings = newest[best[: max(int(experience.successes.sum()), MIN_ENDINGS)]]
        goal, spread = endings.median(0).values, _spread(newest)
        near = (endings - goal).abs().median(0).values.maximum(spread / 100)
        critic.center.copy_(torch.cat([newest.mean(0), torch.zeros(changes.shape[1]), goal]))
        critic.scale.copy_(torch.cat([spread, _spread(changes) / 10, near]))

        inputs, spectra = critic.inputs(experience.states).double(), critic.spectrum(experience.chunks).double()
        centred = inputs - inputs.mean(0)
        gram = centred.T @ centred + RIDGE * len(inputs) * torch.eye(inputs.shape[1])
        critic.usual_weight.copy_(torch.linalg.solve(gram, centred.T @ spectra))
        residuals = spectra - inputs @ critic.usual_weight.double()
        critic.usual_bias.copy_(residuals.mean(0))
        critic.residual_scale.copy_(1.5 * (residuals - residuals.mean(0)).abs().median(0).values + 1e-3)

    @torch.no_grad()
    def values(self, states: Tensor) -> Tensor:
        """(F,), from 0 to 1."""
        return torch.cat([self.value(self.critic.inputs(part)).sigmoid() for part in states.split(4096)])

    def long_advantages(self, experience: Experience) -> Tensor:
        """(F,): how much better than expected the next few chunks went; -inf where the time ran out."""
        transitions, values = Transitions(experience), self.values(experience.states)
        return (transitions.returns(values, LAMBDA) - values).where(transitions.is_known, -torch.inf)

    def fit_value(self, experience: Experience, steps: int) -> None:
        transitions, inputs = Transitions(experience), self.critic.inputs(experience.states)
        targets, (least, most) = torch.empty(len(inputs)), STATE_NOISE
        noise = max(least, most * min(NOISY_EPISODES / len(experience.lengths), 1))

        def loss(step: int) -> Tensor:
            if step % math.ceil(steps / TARGET_UPDATES) == 0:
                targets.copy_(transitions.returns(self.values(experience.states), LAMBDA))
            rows = torch.randint(len(inputs), (BATCH_SIZE,))
            return binary_cross_entropy_with_logits(self.value(_noisy(inputs[rows], noise)), targets[rows])

        minimise("Fitting values", self.value, loss, steps)

    def fit_advantage(self, experience: Experience, steps: int) -> None:
        """Predicting the next state as well teaches it what chunks do, from far more signal than outcomes hold."""
        critic, transitions, values = self.critic, Transitions(experience), self.values(experience.states)
        inputs = critic.inputs(experience.states)
        known = transitions.is_known.nonzero()[:, 0]
        # A ratio is time saved, which counts as much far from the goal, where values are small, as near it.
        advantages = ((transitions.returns(values) + VALUE_FLOOR) / (values + VALUE_FLOOR)).log()
        changes = inputs[transitions.next] - inputs
        advantages, changes = advantages / _spread(advantages[known]), changes / _spread(changes)

        def loss(step: int) -> Tensor:
            rows = known[torch.randint(len(known), (BATCH_SIZE,))]
            hidden = critic.trunk(_noisy(critic.with_chunk(inputs[rows], experience.chunks[rows]), CHUNK_NOISE))
            misses = smooth_l1_loss(self.dynamics(hidden), changes[rows], reduction="none").mean(1)
            of_dynamics = (misses * ~transitions.is_last[rows]).mean()
            return smooth_l1_loss(critic.head(hidden)[:, 0], advantages[rows]) + of_dynamics

        if len(known):
            minimise("Fitting the critic", nn.ModuleList([critic, self.dynamics]), loss, steps)


def minimise(
    title: str, network: nn.Module, loss: Callable[[int], Tensor], steps: int, rates: OptimizerSettings = OPTIMIZER
) -> None:
    optimizer = Optimizer(network, rates, steps)
    with progress(title, steps) as advance:
        for step in range(steps):
            optimizer.zero_grad()
            optimizer.backward(loss(step))
            if rates.max_grad_norm:
                optimizer.clip_gradients()
            optimizer.step(step + 1)
            advance()


def _noisy(values: Tensor, deviation: float) -> Tensor:
    """Against memorising single frames."""
    return values + deviation * torch.randn_like(values)


def _spread(values: Tensor) -> Tensor:
    """Each column's standard deviation, or 1 for a constant one."""
    deviations = (values - values.mean(0)).square().mean(0).sqrt()
    return deviations.where(deviations > TINY, 1.0)
