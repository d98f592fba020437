"""Works out which commands a robot has been sent, where its client does not say. Axes: T observation steps, A action.

openpi's clients run as many actions of each reply as they like, and start a new episode without a word. A chunk that
went on from the end of the last reply would then start with a leap.
"""

import numpy as np

from diffpolicy.data.windows import Observations
from diffpolicy.policy.spec import PolicySpec
from diffpolicy_client.action_space import shortest
from diffpolicy_client.measures import scale_of

LOST = 0.1  # of their range: joints that are on average this far from all of a reply have not been following it
NOISE = 0.01  # likewise: how far they stray from the commands that they do follow
CLEARLY = 2  # times nearer to the joints, for part of a reply to be believed rather than all of it


class Commands:
    def __init__(self, spec: PolicySpec) -> None:
        self._spec, self._steps = spec, spec.policy.n_obs_steps
        self._joints = [each for each in spec.continuity.columns if each.state and spec.action_columns]
        self._kept = self._steps + 2 * max((each.lag for each in self._joints), default=0)
        self._misfits = np.zeros(0)
        """For each number of actions that may have been run, summed over replies: a client keeps to one number."""
        self.reset()

    def reset(self) -> None:
        self._sent = np.full((self._kept, self._spec.action_dim), np.nan, np.float32)
        self._reply = self._sent[:0]
        self.last: np.ndarray | None = None
        """The last command, or else the last action of the last reply."""
        self.are_lost = False

    def replied(self, actions: np.ndarray) -> None:
        self._reply, self.last = actions.copy(), actions[-1].copy()

    def before(self, observation: Observations, given: np.ndarray | None) -> np.ndarray:
        """(T,A), and NaN where unknown. The client may have `given` them all, or the last (A,)."""
        path, count = np.vstack([self._sent, self._reply]), 0
        if given is not None and given.ndim == 2:
            path = np.vstack([np.full_like(self._sent, np.nan), given])
        elif given is not None:
            path = self._ending_at(path, given)
        elif not self._spec.continuity.is_on:
            path[:] = np.nan
        elif len(self._reply) and self._joints:
            count = self._count_run(path, observation)
            path = path[: self._kept + count] if count else np.full_like(path, np.nan)
        self.are_lost = given is None and bool(len(self._reply) and self._joints) and not count
        self._sent, self._reply = path[-self._kept :], self._reply[:0]
        if not np.isnan(self._sent[-1]).any():
            self.last = self._sent[-1]
        return self._sent[-self._steps :].copy()

    def _ending_at(self, path: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Up to the action of the last reply that is nearest to `last`, which a limit may have changed."""
        if not len(self._reply) or np.isnan(last).any():
            return np.vstack([np.full_like(path, np.nan), last])
        distances = np.abs(self._reply - last).sum(1)
        path = path[: len(path) - int(distances[::-1].argmin())]
        return np.vstack([path[:-1] + (last - path[-1]), last])

    def _count_run(self, path: np.ndarray, observation: Observations) -> int:
        """How many actions of the last reply would have left the joints where they are. 0 if no number would."""
        scales, counts = scale_of(self._spec.metadata["action_columns"]), np.arange(1, len(self._reply) + 1)
        first_known = int(np.isnan(path).any(1).argmin())
        errors = []
        for joint in self._joints:
            assert joint.state
            holding = float(observation[joint.state[0]].flatten()[joint.state[1]]) * joint.gain + joint.offset
            # A joint smooths its commands, so take those that are on average its lag old.
            recent = self._kept + counts[:, None] - np.arange(1, max(2, 2 * joint.lag))
            error = path[recent.clip(first_known), joint.action] - holding
            error = shortest(error, joint.wrap[0]) if joint.wrap else error
            errors.append(np.abs(error.mean(1)) / scales[joint.action])
        misfits = NOISE + np.mean(errors, axis=0)
        if misfits.min() > LOST:
            return 0
        self._misfits = self._misfits + misfits if len(self._misfits) == len(misfits) else misfits
        best = int(self._misfits.argmin())
        is_near_end = counts[best] >= 0.9 * counts[-1] - 1  # the lag is not known more closely
        return int(counts[-1] if is_near_end or self._misfits[-1] <= CLEARLY * self._misfits[best] else counts[best])
