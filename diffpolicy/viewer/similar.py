"""The training frames that a policy finds most like an episode's: the nearest by what its denoiser is given."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from diffpolicy.data.source import EpisodeSource
from diffpolicy.evaluation.plans import observations
from diffpolicy.inspection.recordings import Recordings
from diffpolicy.policy import Policy
from diffpolicy.utils.console import progress

NEIGHBOURS = 2
MAX_EPISODES, MAX_FRAMES, MAX_CAMERA_FRAMES, FRAMES_AT_ONCE = 50, 20_000, 1_500, 32


class TrainingFrames:
    """An even sample of the frames of `episodes`."""

    def __init__(self, policy: Policy, recordings: Recordings, episodes: Sequence[int]) -> None:
        self.recordings, self._policy, lengths = recordings, policy, recordings.source.episode_lengths
        most = MAX_CAMERA_FRAMES if policy.spec.cameras else MAX_FRAMES
        self._stride, self._encoded = 1 + sum(lengths[episode] for episode in episodes) // most, {}
        with progress("Encoding training frames", len(episodes)) as advance:
            for episode in episodes:
                self._encoded[episode] = self._encode(recordings.source, episode, self._stride)
                advance()

    def nearest(self, data: Recordings, episode: int) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Each step at which the policy plans, and its neighbours' episodes and steps, one from an episode."""
        stride = self._policy.n_action_steps
        others = {e: each for e, each in self._encoded.items() if (e != episode or data is not self.recordings)}
        for number, query in enumerate(self._encode(data.source, episode, stride)):
            best = {other: (encoded - query).norm(dim=1).min(0) for other, encoded in others.items()}
            closest = sorted(best, key=lambda other: float(best[other].values))[:NEIGHBOURS]
            yield number * stride, [(other, self._stride * int(best[other].indices)) for other in closest]

    @torch.inference_mode()
    def _encode(self, source: EpisodeSource, episode: int, stride: int) -> Tensor:
        policy, steps = self._policy, range(0, source.episode_lengths[episode], stride)
        batches = observations(policy, source, episode, steps, FRAMES_AT_ONCE)
        return torch.cat([policy.encode_obs(policy.preprocessor.prepare(obs)).cond.cpu() for obs in batches])
