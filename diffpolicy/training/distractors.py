"""Teaches each of several tasks to ignore the objects of the others, by swapping those between the samples of a batch.

Where they lie tells one demonstration from another, so a network memorises by it, and misses the object that was named.
The training loss cannot tell such a feature from a useful one, but the robot's motion can: in unseen episodes, it
predicts where its own object is, and no other. Axes: K tasks, N windows, B batch, T steps, F features.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from diffpolicy.data.tables import MemoryTable
from diffpolicy.data.windows import Batch, Observations, Windows
from diffpolicy.policy import Policy
from diffpolicy.training.frozen import FRAMES_AT_ONCE
from diffpolicy.utils.console import progress
from diffpolicy.utils.transfers import upload

MIN_EPISODES, MAX_EPISODES = 16, 200  # of a task. Fewer predict nothing, and more can teach what matters only rarely
WINDOWS, FOLDS, PHASES = 1000, 4, 4
AHEAD = (0, 1 / 24, 1 / 12, 1 / 6, 1 / 3, 2 / 3)  # shares of an episode
MIN_EXPLAINED = 0.35
MIN_VARIATION = 0.035  # two pixels of a keypoint. What varies less is a landmark, or goes with the robot's pose


class Distractors:
    """`instruction` is the observed text's key. A camera counts once its encoder is frozen."""

    def __init__(self, policy: Policy, windows: Windows, instruction: str) -> None:
        self._policy, self._windows, self._instruction = policy, windows, instruction
        columns = policy.spec.robot.columns if policy.spec.robot else []
        self._own = list(dict.fromkeys(column.state for column in columns if column.state))
        self._episodes = torch.arange(len(windows.counts)).repeat_interleave(torch.tensor(windows.counts))
        newest, table = windows.newest_frames(), cast(MemoryTable, windows.observed[instruction].table)
        tasks = table.values[newest].unique(return_inverse=True)[1]
        self._samples = [
            own[torch.linspace(0, len(own) - 1, min(len(own), WINDOWS)).long()]
            for own in tasks.argsort(stable=True).split(tasks.bincount().tolist())
        ]
        self._sentences = table.gather(torch.stack([newest[each[:1]] for each in self._samples]))[:, 0]
        self.masks: Observations = {}
        """(K,F): which features each task ignores, for the keys that have any."""
        self._has_seen_cameras = False
        sampled = newest[torch.cat(self._samples), None]
        spreads = {key: self._vector(key, sampled).std(0).clamp(min=1e-6) for key in policy.spec.vectors}
        self._find(lambda indices: {key: self._vector(key, newest[indices, None]) / spreads[key] for key in spreads})

    def shuffled(self, batch: Batch, generator: torch.Generator) -> Batch:
        if batch.features and not self._has_seen_cameras:
            self._has_seen_cameras = True
            self._find(self._keypoints)
        if not self.masks:
            return batch
        told = batch.vectors[self._instruction][:, -1]
        tasks = torch.cdist(told, upload(self._sentences, told.device)).argmin(1)
        others = torch.randperm(len(told), generator=generator)

        def swap(key: str, values: Tensor) -> Tensor:
            if key not in self.masks:
                return values
            mask = upload(self.masks[key], tasks.device)[tasks].view(len(values), 1, *values.shape[2:])
            return values[upload(others, values.device)].where(mask.to(values.device), values)

        vectors, features = ({key: swap(key, x) for key, x in each.items()} for each in (batch.vectors, batch.features))
        return replace(batch, vectors=vectors, features=features)

    def _find(self, read: Callable[[Tensor], Observations]) -> None:
        """`read` gives the features (N,F) of some windows."""
        with progress("Finding distractors", len(self._samples)) as advance:
            for task, indices in enumerate(self._samples):
                distinct, episodes = self._episodes[indices].unique(return_inverse=True)
                if self._own and MIN_EPISODES <= len(distinct) <= MAX_EPISODES:
                    motion = self._motion(indices)
                    for key, features in read(indices).items():
                        found = is_distractor(features, *motion, episodes)
                        found[[column for name, column in self._own if name == key]] = False
                        if found.any():
                            self.masks.setdefault(key, found.new_zeros(len(self._samples), len(found)))[task] = found
                advance()

    def _motion(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The robot's pose, and its poses and commands from then on."""
        windows = self._windows
        lengths = torch.tensor([len(each) for each in windows.episode_frames()])[self._episodes[indices]]
        frames = windows.frame_numbers(indices, (lengths.median() * torch.tensor(AHEAD)).round().long())[0]
        poses = torch.stack([self._vector(key, frames.view(-1, 1))[:, column] for key, column in self._own], dim=1)
        poses = poses.view(*frames.shape, -1)
        return poses[:, 0], torch.cat([poses, windows.actions[frames]], dim=2).flatten(1)

    def _vector(self, key: str, frames_N1: Tensor) -> Tensor:
        return self._windows.observed[key].table.gather(frames_N1).flatten(1)

    @torch.no_grad()
    def _keypoints(self, indices: Tensor) -> Observations:
        """Without augmentation, whose shifts nothing predicts."""
        policy, parts = self._policy, []
        for part in indices.split(FRAMES_AT_ONCE):
            frames = {key: values.to(policy.device) for key, values in self._windows.batch(part).frames.items()}
            parts.append(policy.encoder.encode(policy.preprocessor.normalize(frames)))
        return {key: torch.cat([each[key][:, -1] for each in parts]).cpu() for key in parts[0]}


def is_distractor(features: Tensor, pose: Tensor, motion: Tensor, episodes: Tensor) -> Tensor:
    """(F,): which of `features` (N,F) say something besides the robot's `pose`, but nothing of its `motion`.

    Each phase of the `episodes`, which are in order, is judged by itself, since an object may matter in only one.
    """
    lengths = episodes.bincount()
    phases = PHASES * (torch.arange(len(episodes)) - (lengths.cumsum(0) - lengths)[episodes]) // lengths[episodes]
    varies = is_explained = torch.zeros(features.shape[1], dtype=torch.bool)
    for rows in (phases == phase for phase in phases.unique()):
        news = _held_out_error(pose[rows], features[rows], episodes[rows] % FOLDS, ridge=1.0)
        unexplained = _held_out_error(motion[rows], features[rows], episodes[rows] % FOLDS, ridge=0.1)
        is_news = news > MIN_VARIATION**2
        varies, is_explained = varies | is_news, is_explained | is_news & (unexplained < (1 - MIN_EXPLAINED) * news)
    return varies & ~is_explained


def _held_out_error(inputs: Tensor, targets: Tensor, folds: Tensor, ridge: float) -> Tensor:
    """(F,): the mean squared error of kernel ridge regression, for each fold fitted to the others."""
    inputs, targets = (inputs - inputs.mean(0)) / inputs.std(0).clamp(min=1e-6), targets - targets.mean(0)
    distances = torch.cdist(inputs, inputs).square()
    kernel, errors = (-distances / (2 * distances.mean()).clamp(min=1e-6)).exp(), torch.empty_like(targets)
    for held in (folds == fold for fold in range(FOLDS)):
        weights = torch.linalg.solve(kernel[~held][:, ~held] + ridge * torch.eye(int((~held).sum())), targets[~held])
        errors[held] = targets[held] - kernel[held][:, ~held] @ weights
    return errors.square().mean(0)
