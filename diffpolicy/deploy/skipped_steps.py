"""Notices a client that sends one observation for each chunk, as openpi's `ActionChunkBroker` does."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from diffpolicy.policy.spec import PolicySpec
from diffpolicy_client.measures import mean_motions

WINDOW = 100


class SkippedSteps:
    """Between its requests, the robot moves further on average than it ever did in a step of training."""

    def __init__(self, spec: PolicySpec) -> None:
        self._columns, self._threshold = spec.metadata["columns"], spec.thresholds.get("motion", {}).get("")
        self._vectors: dict[str, deque[np.ndarray]] = {key: deque(maxlen=WINDOW) for key in self._columns}

    def check(self, observation: Mapping[str, np.ndarray]) -> bool:
        if not (self._threshold and self._columns):
            return False
        for key, values in self._vectors.items():
            values.append(observation[key].ravel())
        episode = {key: np.array(values) for key, values in self._vectors.items()}
        means = mean_motions(episode, self._columns, most=2 * self._threshold)  # one leap may be a new episode
        return bool(len(means) and means[-1] > self._threshold)
