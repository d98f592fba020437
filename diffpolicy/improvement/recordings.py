"""Rollouts that a robot recorded: their outcomes, and the frames at which a person had taken over."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from diffpolicy.config.settings import DataSettings, RecordingSettings
from diffpolicy.data.outcomes import flags_by_episode, success_key
from diffpolicy.data.source import episode_numbers
from diffpolicy.data.split import positions_of
from diffpolicy.data.windows import Observations, Windows
from diffpolicy.envs.replay import open_with_simulator
from diffpolicy.improvement import takeovers
from diffpolicy.improvement.experience import Experience, experience_of
from diffpolicy.improvement.trials import Trials, trial_in
from diffpolicy.inspection.trials import INTERVENTION
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import check_readable, windows_for
from diffpolicy.policy.other_data import column_order, warn_of_other_data
from diffpolicy.registry import validate


def data_settings(policy: Policy, given: dict[str, object]) -> DataSettings:
    """For a dataset that a trained policy is to read."""
    spec = policy.spec
    kinds = {key: each["name"] for key, each in spec.observations.items()}
    return validate(
        DataSettings, {"aliases": spec.alias_settings} | given | {"obs_keys": list(kinds), "kinds": kinds}, "data"
    )


class Recordings:
    def __init__(self, given: RecordingSettings, policy: Policy) -> None:
        chosen = given.model_dump(exclude_none=True, exclude={"successes"})
        data = data_settings(policy, chosen | {"val_fraction": 0, "train_mask": "all", "screen": False})
        spec = policy.spec
        dataset, _ = open_with_simulator(data, spec.env, str(data.path), order=column_order(spec), resumes=True)
        check_readable(policy.spec, dataset)
        warn_of_other_data(policy.spec, dataset)
        source, self.dataset, self.episodes = dataset.source, dataset, dataset.training
        self._successes = flags_by_episode(source, success_key(source))
        if given.successes is not None:
            succeeded = positions_of(episode_numbers(source), given.successes, "data.successes")
            self._successes = {episode: np.array([episode in succeeded]) for episode in self.episodes}
        helped = flags_by_episode(source, INTERVENTION)
        self.taken_over = {e: helped.get(e, np.zeros(source.episode_lengths[e], bool)) for e in self.episodes}
        self.corrected = [episode for episode in self.episodes if self.taken_over[episode].any()]
        self.outcomes = {
            episode: bool(self._successes[episode].any())
            for episode in self.episodes
            if episode in self._successes and episode not in self.corrected
        }
        """Of the episodes that the policy ran alone."""

    def windows(self, policy: Policy, episodes: list[int], with_labels: bool) -> Windows:
        return windows_for(policy, self.dataset, episodes, self.dataset.cache_dir, with_labels=with_labels).load()

    def corrections(self, policy: Policy) -> tuple[Windows, Tensor]:
        """The windows of the episodes with takeovers, and which of their frames to imitate."""
        windows, imitated, gaps = self.windows(policy, self.corrected, with_labels=True), [], []
        for episode, frames in zip(self.corrected, windows.episode_frames(), strict=True):
            batch = windows.batch(torch.from_numpy(frames), without=policy.spec.modalities.keys() - policy.spec.vectors)
            vectors = {key: batch.vectors[key][:, -1].numpy() for key in policy.spec.vectors}
            actions, taken_over = windows.actions[frames].numpy(), self.taken_over[episode]
            is_gap = takeovers.gaps(policy.spec, vectors, taken_over)
            imitated.append(takeovers.after_handovers(policy.spec, vectors, actions, taken_over, is_gap))
            gaps.append(frames[is_gap])
        return windows.broken_at(torch.from_numpy(np.concatenate(gaps))), torch.from_numpy(np.concatenate(imitated))

    def flagged(self, key: str) -> set[int]:
        return {episode for episode, frames in flags_by_episode(self.dataset.source, key).items() if frames.any()}

    def experience(self, policy: Policy, episodes: list[int]) -> list[Experience]:
        parts = []
        for windows, own, success in self._until_success(policy, episodes):
            observe, scores = partial(_observations, windows, own), torch.zeros(len(own))
            parts.append(experience_of(policy, observe, windows.actions[own], scores, success)[0])
        return parts

    def trials(self, policy: Policy, episodes: list[int]) -> list[Trials]:
        return [trial_in(policy, *each) for each in self._until_success(policy, episodes)]

    def _until_success(self, policy: Policy, episodes: list[int]) -> Iterator[tuple[Windows, Tensor, bool]]:
        """The frames and the outcome of episodes that have `outcomes`."""
        windows = self.windows(policy, episodes, with_labels=False)
        for episode, frames in zip(episodes, map(torch.from_numpy, windows.episode_frames()), strict=True):
            # A flag that is set from the first frame on says that the episode succeeded, and not when.
            first = int(self._successes[episode].argmax())
            yield windows, frames[: first + 1] if first else frames, self.outcomes[episode]


def _observations(windows: Windows, frames: Tensor, numbers: Tensor) -> Observations:
    return windows.batch(frames[numbers]).obs
