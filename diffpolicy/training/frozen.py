"""The last steps of a run may leave the camera encoders as they are, and learn from features computed once.

An encoder finds its keypoints long before the other networks have learnt what each of many tasks does with them, and
without it a sample costs a twentieth. Axes: K copies, N frames, T steps, F features.
"""

from dataclasses import replace

import torch
from torch import Tensor

from diffpolicy.data.windows import Batch, Windows
from diffpolicy.policy import Policy
from diffpolicy.training.batches import Purpose, generator_for
from diffpolicy.utils.console import progress
from diffpolicy.utils.random import BatchRandom

BATCHES, COST = 8, 0.25  # a frozen step takes that many batches, in about that share of the time
ENCODING_SHARE = 0.5  # of what a frame costs in a training step
ENOUGH_FRAMES, MAX_COPIES = 200_000, 4  # fewer are encoded several times, each with other augmentation
FRAMES_AT_ONCE = 32
FRAME = "frame"


class FrozenCameras:
    def __init__(self, policy: Policy, windows: Windows, seed: int) -> None:
        self._policy, self._windows, self._seed = policy, windows, seed
        newest = windows.newest_frames()
        self._frames, counts = newest.unique(return_inverse=True, return_counts=True)[1:]  # windows may be repeated
        self._distinct = self._frames.argsort(stable=True)[counts.cumsum(0) - 1]
        self._copies = min(max(ENOUGH_FRAMES // len(counts), 1), MAX_COPIES)
        self.encodings = self._copies * len(counts)
        self.features = {
            key: torch.zeros(self._copies, len(counts), encoder.steps, encoder.features)
            for key, encoder in policy.encoder.by_key.items()
            if key in policy.spec.cameras
        }
        """(K,N,T,F). They follow from the weights and the seed, so a resume computes them again."""
        self.are_encoded = False

    def load(self, indices: Tensor) -> Batch:
        """`complete` adds the cameras, since batches are loaded ahead of the step that freezes them."""
        return replace(self._windows.batch(indices, without=self.features), extras={FRAME: self._frames[indices]})

    def complete(self, batch: Batch, generator: torch.Generator) -> Batch:
        if not self.are_encoded:
            self._encode()
        frames = batch.extras[FRAME]
        copies = torch.randint(self._copies, frames.shape, generator=generator)
        return replace(batch, features={key: values[copies, frames] for key, values in self.features.items()})

    @torch.no_grad()
    def _encode(self) -> None:
        policy, generator = self._policy, generator_for(self._seed, Purpose.FEATURES)
        parts = torch.arange(len(self._distinct)).split(FRAMES_AT_ONCE)
        policy.encoder.camera_encoders.eval()
        with progress("Encoding frames", self._copies * len(parts)) as advance:
            for copy, frames in ((copy, frames) for copy in range(self._copies) for frames in parts):
                seen = {
                    key: x.to(policy.device) for key, x in self._windows.batch(self._distinct[frames]).frames.items()
                }
                random = BatchRandom(generator, len(frames), slice(None), policy.device)
                inputs = policy.preprocessor.normalize(policy.preprocessor.reframe(seen, random), random)
                for key, features in policy.encoder.encode(inputs).items():
                    self.features[key][copy, frames] = features.cpu()
                advance()
        self.are_encoded = True
