"""Teaches tasks that share a scene to ignore each other's objects, by swapping those between the samples of a batch.

Where they lie tells one demonstration from another, so a network memorises by it, and misses the object that was named.
The training loss cannot tell such a feature from a useful one, but the robot's motion can: in unseen episodes, it
predicts where its own object is, and no other. Axes: K tasks, N windows, B batch, T steps, F features.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from diffpolicy.data.windows import Batch, Observations, Windows
from diffpolicy.policy import Policy
from diffpolicy.training.frozen import FRAMES_AT_ONCE
from diffpolicy.utils.console import progress
from diffpolicy.utils.transfers import upload

MIN_EPISODES, MAX_EPISODES = 16, 200  # of a task. Fewer predict nothing, and more can teach what matters only rarely
WINDOWS, FOLDS, PHASES = 1000, 4, 4
AHEAD = (0, 1 / 24, 1 / 12, 1 / 6, 1 / 3, 2 / 3)  # shares of an episode
IGNORED, USED = 0.35, 0.7  # shares of a feature that the motion explains
# Between two tasks' mean starts, squared, as a share of their variances. Swapping in other scenes lowers success.
MAX_SCENE_GAP = 0.25
MIN_VARIATION = 0.035  # two pixels of a keypoint. What varies less is a landmark, or goes with the robot's pose


class Distractors:
    """`instruction` is the observed text's key. A camera counts once its encoder is frozen."""

    def __init__(self, policy: Policy, windows: Windows, instruction: str) -> None:
        self._policy, self._windows, self._instruction = policy, windows, instruction
        columns = policy.spec.robot.columns if policy.spec.robot else []
        self._own = list(dict.fromkeys(column.state for column in columns if column.state))
        self._episodes, self._samples = windows.episode_numbers(), []
        for own in windows.by_instruction([instruction]):
            self._samples.append(own[torch.linspace(0, len(own) - 1, min(len(own), WINDOWS)).long()])
        newest = windows.newest_frames()
        self._sentences = self._vector(instruction, torch.stack([newest[each[:1]] for each in self._samples]))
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
        starts = {}
        for task, indices in enumerate(self._samples):
            counts = self._episodes[indices].unique_consecutive(return_counts=True)[1]
            if self._own and MIN_EPISODES <= len(counts) <= MAX_EPISODES:
                starts[task] = torch.cat([*read(indices[counts.cumsum(0) - counts]).values()], dim=1)
        peers = {task: [n for n in starts if n != task and is_same_scene(starts[task], starts[n])] for task in starts}
        shares, tasks = {}, [task for task in peers if peers[task]]
        with progress("Finding distractors", len(tasks)) as advance:
            for task in tasks:
                shares[task] = self._explained(self._samples[task], read)
                advance()
        for task, own in shares.items():
            ignored = {key: values < IGNORED for key, values in own.items()}
            theirs = {
                key: ignored[key] & torch.stack([shares[n][key] > USED for n in peers[task]]).any(0) for key in own
            }
            if any(each.any() for each in theirs.values()):
                for key in own:
                    # A column that no task follows may be a force. But most keypoints follow a blend of objects.
                    found = theirs[key] if key in self._policy.spec.vectors else ignored[key]
                    if found.any():
                        self.masks.setdefault(key, found.new_zeros(len(self._samples), len(found)))[task] = found

    def _explained(self, indices: Tensor, read: Callable[[Tensor], Observations]) -> Observations:
        windows, episodes = self._windows, self._episodes[indices]
        length = torch.tensor([len(each) for each in windows.episode_frames()])[episodes].median()
        frames = windows.frame_numbers(indices, (length * torch.tensor(AHEAD)).round().long())[0]
        poses = torch.stack([self._vector(key, frames.view(-1, 1))[:, column] for key, column in self._own], dim=1)
        poses, episodes = poses.view(*frames.shape, -1), episodes.unique(return_inverse=True)[1]
        motion = torch.cat([poses, windows.actions[frames]], dim=2).flatten(1)
        shares = {key: explained(values, poses[:, 0], motion, episodes) for key, values in read(indices).items()}
        for key, column in self._own:
            if key in shares:
                shares[key][column] = torch.nan
        return shares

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


def is_same_scene(first: Tensor, second: Tensor) -> bool:
    """Whether two tasks' episodes start (N,F) so alike that only the instruction tells them apart."""
    return bool((first.mean(0) - second.mean(0)).square().sum() < MAX_SCENE_GAP * (first.var(0) + second.var(0)).sum())


def explained(features: Tensor, pose: Tensor, motion: Tensor, episodes: Tensor) -> Tensor:
    """(F,): of what `features` (N,F) say besides the robot's `pose`, the share that its `motion` explains. NaN if none.

    It is that of the best phase of the `episodes`, which are in order, since an object may matter in only one.
    """
    lengths = episodes.bincount()
    phases = PHASES * (torch.arange(len(episodes)) - (lengths.cumsum(0) - lengths)[episodes]) // lengths[episodes]
    best = torch.full(features.shape[1:], torch.nan)
    for rows in (phases == phase for phase in phases.unique()):
        news = _held_out_error(pose[rows], features[rows], episodes[rows] % FOLDS, ridge=1.0)
        unexplained = _held_out_error(motion[rows], features[rows], episodes[rows] % FOLDS, ridge=0.1)
        best = best.fmax((1 - unexplained / news).where(news > MIN_VARIATION**2, torch.nan))
    return best


def _held_out_error(inputs: Tensor, targets: Tensor, folds: Tensor, ridge: float) -> Tensor:
    """(F,): the mean squared error of kernel ridge regression, for each fold fitted to the others."""
    inputs, targets = (inputs - inputs.mean(0)) / inputs.std(0).clamp(min=1e-6), targets - targets.mean(0)
    distances = torch.cdist(inputs, inputs).square()
    kernel, errors = (-distances / (2 * distances.mean()).clamp(min=1e-6)).exp(), torch.empty_like(targets)
    for held in (folds == fold for fold in range(FOLDS)):
        weights = torch.linalg.solve(kernel[~held][:, ~held] + ridge * torch.eye(int((~held).sum())), targets[~held])
        errors[held] = targets[held] - kernel[held][:, ~held] @ weights
    return errors.square().mean(0)
