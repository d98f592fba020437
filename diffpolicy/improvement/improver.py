"""A policy that is being improved, with all that its next round needs."""

from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from diffpolicy.improvement.experience import Experience, executed_waypoints, joined
from diffpolicy.improvement.learner import Learner
from diffpolicy.improvement.samplers.critic import Critic
from diffpolicy.improvement.trials import Trials
from diffpolicy.policy import Policy
from diffpolicy.policy.collecting import STARTS
from diffpolicy.utils.tensor_files import read_tensors

SMOOTHNESS_RANGE = 0.1, 1.2


class Search(NamedTuple):
    """Which candidates a critic chooses among, and what roughness costs them."""

    samples: int
    """With eight, a chunk takes under three times as long as with one."""
    variants: int
    smoothness: float
    """What the usual roughness costs at first, in deviations of the advantage."""
    free_bends: float = 0.0
    """The share of it that costs nothing. Where advantages are faint, any cost on all of it rewards standing still."""
    blend: float = 0.0
    offset: float = 0.0
    """The largest offset's deviation, beside how far a chunk usually moves."""


class Improver:
    """A critic learns from its `experience`, and retraining from its `trials`."""

    def __init__(self, policy: Policy, experience: Experience | None = None, trials: Trials | None = None) -> None:
        self.policy, self.experience, self.trials = policy, experience, trials or {}
        self.learner: Learner | None = None
        self.candidate: Policy | None = None
        """For the policy's place, once a robot's trials show that it is better."""

    @classmethod
    def restore(cls, policy: Policy, state_dir: Path, has_learner: bool) -> "Improver":
        stored = read_tensors(state_dir / "experience.safetensors")
        improver = (
            cls(policy, trials=stored) if STARTS in stored else cls(policy, Experience(**stored) if stored else None)
        )
        if has_learner:
            assert isinstance(policy.sampler, Critic)
            improver.learner = Learner(deepcopy(policy.sampler).cpu())
            improver.learner.load_state_dict(read_tensors(state_dir / "learner.safetensors"))
        return improver

    def state_dicts(self) -> dict[str, dict[str, Tensor]]:
        return {
            "experience": self.trials or (self.experience._asdict() if self.experience else {}),
            "learner": self.learner.state_dict() if self.learner else {},
        }

    @property
    def episodes(self) -> int:
        return len(self.trials.get("lengths", self.experience.lengths if self.experience else ()))

    def begin_anew(self, policy: Policy) -> None:
        """With a policy whose features are not those of the experience."""
        self.policy, self.experience, self.trials, self.candidate = policy, None, {}, None

    def add(self, episodes: list[Experience]) -> None:
        self.experience, self.trials = joined([self.experience, *episodes] if self.experience else episodes), {}

    def learn(self, search: Search, steps: int) -> None:
        """The first call starts a new critic, on all the experience that there is."""
        assert self.experience
        if not self.learner:
            self.policy = self._with_new_critic(search.samples, search.variants)
            self.learner, steps = self.new_learner(self.experience), 2 * steps
            self.learner.critic.offset_size.copy_(search.offset * self._offset_size(self.experience))
            for name in ("smoothness", "free_bends", "blend"):
                self.learner.critic.get_buffer(name).fill_(getattr(search, name))
        self.learner.fit_value(self.experience, -(-steps // 2))
        self.learner.fit_advantage(self.experience, steps)
        assert self.policy.sampler
        self.policy.sampler.load_state_dict(self.learner.critic.state_dict())

    def new_learner(self, experience: Experience) -> Learner:
        learner = Learner(self.policy.new_sampler())
        learner.fit_statistics(experience)
        learner.critic.bend_weights.copy_(_bend_weights(experience))
        return learner

    def weigh_smoothness(self, factor: float) -> None:
        """From the next `learn` on."""
        if self.learner:
            self.learner.critic.smoothness.mul_(factor).clamp_(*SMOOTHNESS_RANGE)

    def _with_new_critic(self, samples: int, variants: int) -> Policy:
        old, plain = self.policy, self.policy.spec.without_sampler()
        critic = {"name": "critic", "samples": samples, "variants": variants, "steps": executed_waypoints(old)}
        critic["plain_noise_scale"] = plain.process["noise_scale"]
        policy = Policy(plain.replace(sampler=critic, process=plain.process | {"noise_scale": 1.0}))
        policy.load_state_dict(old.state_dict_without_sampler(), strict=False)
        return policy.to(old.device).eval().requires_grad_(False)

    def _offset_size(self, experience: Experience) -> Tensor:
        """(H,W): grows over the executed steps, so that a chunk leaves its course smoothly."""
        policy, steps = self.policy, executed_waypoints(self.policy)
        spread = policy.action_normalizer.spread.cpu().expand(policy.horizon, -1)
        start, end = (experience.chunks[:, n] * spread[policy.first_action + n] for n in (0, steps - 1))
        ramp = ((torch.arange(policy.horizon) - policy.first_action + 1) / steps).clamp(0, 1)[:, None]
        return (ramp * (end - start).std(0, correction=0) / spread).nan_to_num(0, 0, 0)


def _bend_weights(experience: Experience) -> Tensor:
    """(A,). A column counts by its own spread, so that units do not matter."""
    weights = (1 / experience.actions.std(0, correction=0)).nan_to_num(0, 0, 0)
    bends = torch.cat([each.diff(n=2, dim=0).abs() for each in experience.actions.split(experience.lengths.tolist())])
    return (weights / (bends.mean(0) @ weights * experience.chunks.shape[1])).nan_to_num(0, 0, 0)
