"""Retrains an arm's policy on its demonstrations and its own quick successes. The encoders stay as they are."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.config.design import has_own_transforms
from diffpolicy.config.settings import ImproveConfig
from diffpolicy.core import masked_mean
from diffpolicy.data.windows import Batch, Observations, Windows
from diffpolicy.improvement.corrections import RATE_SHARE, Corrections
from diffpolicy.improvement.distillation import WARMUP_STEPS, lowered_rates
from diffpolicy.improvement.learner import minimise
from diffpolicy.improvement.trials import Trials, batch_of, joined_trials, of_episodes, trial_in
from diffpolicy.policy import Policy
from diffpolicy.policy.collecting import STARTS
from diffpolicy.training.neighbours import compared_features, nearest
from diffpolicy.utils.console import log, progress

PAIRS, NEIGHBOURS = 64, 32
DEMONSTRATED_SHARE = 0.4
QUICK = 1.3  # times the median success. A longer one fumbled first, and would teach the fumble
MAX_WINDOWS = 16_000  # of demonstrations, and of successes, since finding neighbours takes the square of it


def can_retrain(config: ImproveConfig, policy: Policy, run_settings: dict[str, Any]) -> bool:
    """Retraining extrapolates between episodes, which suits joints' position targets within one task.

    With increments it lost success, and it gained less than a critic where an object is pushed.
    """
    spec, data = policy.spec, run_settings.get("data", {})
    return (
        (spec.transforms.get("targets") or {}).get("name") == "relative_targets"
        and not has_own_transforms(spec.transforms)
        and all(each["name"] != "text" for each in spec.observations.values())
        and all(len(each.values) <= 2 for each in spec.controlled_robot.columns)
        and not spec.sampler
        and bool(config.improve.demonstrations or data.get("path") or data.get("demos"))
    )


class Retraining:
    def __init__(
        self,
        source: Policy,
        demonstrations: Windows,
        run_settings: dict[str, Any],
        corrections: Sequence[Corrections] = (),
    ) -> None:
        self._source, self._windows, self._corrections = source, demonstrations, corrections
        self._rates = lowered_rates(run_settings, RATE_SHARE).model_copy(update={"warmup_steps": WARMUP_STEPS})

    @cached_property
    def demonstrations(self) -> Trials:
        windows, parts = self._windows.load(), []
        every = -(-len(windows) // (MAX_WINDOWS * self._source.spec.policy.waypoint_stride))
        episodes = [each for each in torch.arange(len(windows)).split(windows.counts) if len(each)][::every]
        with progress("Encoding demonstrations", len(episodes)) as advance:
            for indices in episodes:
                parts.append(trial_in(self._source, windows, indices))
                advance()
        for rollouts, is_imitated in self._corrections:  # or they would be forgotten
            for frames in map(torch.from_numpy, rollouts.episode_frames()):
                if is_imitated[frames].any():
                    start = trial_in(self._source, rollouts, frames[:1])[STARTS]
                    parts.append(trial_in(self._source, rollouts, frames[is_imitated[frames]]) | {STARTS: start})
        return joined_trials(parts)

    def first_trials(self) -> Trials:
        """What there is before any trial: where the demonstrations began."""
        shown = self.demonstrations
        return of_episodes(shown, shown["lengths"] < 0)

    def retrained(self, policy: Policy, trials: Trials, steps: int) -> Policy:
        """Each window is moved towards or away from a like moment of another episode, as is its plan.

        That teaches how the plan changes with the scene, which carries beyond the starts that have succeeded.
        """
        lengths, policy = trials["lengths"], deepcopy(policy)
        quick = lengths * (lengths <= QUICK * lengths[lengths > 0].float().median())
        quick = quick * (quick.flip(0).cumsum(0).flip(0) <= MAX_WINDOWS)  # the newest
        data = joined_trials([self.demonstrations, of_episodes(trials, quick > 0)])
        counts = [count for count in data["lengths"].tolist() if count]
        log.info(f"Learns    from {int((quick > 0).sum())} quick successes, of {int((lengths > 0).sum())} so far")
        compared = compared_features(batch_of(data, slice(None))[0])
        neighbours = nearest(compared, counts, min(NEIGHBOURS, max(len(counts) - 1, 1)))
        shown, own = len(self.demonstrations["actions"]), int(quick.sum())
        shares, sizes = torch.tensor([DEMONSTRATED_SHARE, 1 - DEMONSTRATED_SHARE]), torch.tensor([shown, own])
        weights = (shares / sizes).repeat_interleave(sizes)
        anchors = torch.multinomial(weights, steps * PAIRS, replacement=True).view(steps, -1)

        def loss(step: int) -> Tensor:
            partners = neighbours[anchors[step], torch.randint(neighbours.shape[1], (PAIRS,))]
            return _pair_loss(policy, *batch_of(data, torch.cat([anchors[step], partners]), policy.device))

        networks = nn.ModuleList([policy.encoder.mlp, policy.denoiser]).requires_grad_()
        minimise("Retraining", networks, loss, steps, self._rates)
        networks.requires_grad_(False).zero_grad()
        return policy


def _pair_loss(policy: Policy, batch: Batch, features: Observations) -> Tensor:
    """The second half of the batch has the partners of the first."""
    batch = policy.preprocessor.transform_batch(batch, torch.default_generator)
    joined = policy.encoder.join(policy.encoder.encode(policy.preprocessor.normalize(batch.vectors)) | features)
    actions, shares = policy.action_normalizer(batch.actions), (2 * torch.rand(2 * PAIRS, 1) - 1).to(joined)
    cond = policy.encoder.mlp(joined.lerp(joined.roll(PAIRS, 0), shares))
    actions = actions.lerp(actions.roll(PAIRS, 0), shares[..., None])
    noisy, timestep, target = policy.process.noised(actions, torch.default_generator)
    errors = policy.weighted_errors(policy.denoiser(noisy, timestep, cond), target)
    return masked_mean(errors, batch.action_mask & batch.action_mask.roll(PAIRS, 0))
