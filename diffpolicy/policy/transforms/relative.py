"""Makes actions relative to the newest readings. Axes: B batch, A action."""

import math
from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.rotations import Angle, from_6d, to_6d
from diffpolicy.policy.transforms.transform import Transform, column_of
from diffpolicy.registry import TRANSFORMS
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy.utils.errors import require

Pair = tuple[NonNegativeInt, str, NonNegativeInt, float]
"""An action column, the key and column that it drives, and the action for one unit of that."""


@TRANSFORMS.register("relative_targets")
class RelativeTargets(Transform):
    """Makes position targets offsets from their joints' newest readings, in whatever key, order and unit those come.

    The next few offsets are small, so normalising them gives the network a far finer scale than the joint's range.
    """

    def __init__(self, pairs: Sequence[Pair]) -> None:
        self.pairs = pairs

    def check(self, obs: Observations, action_dim: int) -> None:
        for _, key, column, _ in self.pairs:
            self.require_columns(obs, key, [column])
        self.require_action_columns(action_dim, (each[0] for each in self.pairs))

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        return actions - _readings(self.pairs, actions, obs)

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        return actions + _readings(self.pairs, actions, obs)


def _readings(pairs: Sequence[Pair], actions: Tensor, obs: Observations) -> Tensor:
    """(B,1,A): the newest readings in the actions' units, and 0 for the columns that stay absolute."""
    columns = [torch.zeros_like(actions[:, 0, 0])] * actions.shape[-1]
    for action, key, column, gain in pairs:
        columns[action] = gain * column_of(obs[key], column)[:, -1]
    return torch.stack(columns, dim=-1)[:, None]


@TRANSFORMS.register("relative_actions")
class RelativeActions(Transform):
    """Makes the leading action columns offsets from the newest value of the observation `anchor`.

    `columns` says how many, by default all of the anchor's. The rest, such as a gripper, stay absolute,
    and so do the columns listed in `absolute`, such as the first gripper of two arms.
    The angles in `wraps` go the short way round. A new run finds them in its data.
    """

    def __init__(
        self,
        anchor: str,
        columns: PositiveInt | None = None,
        absolute: Sequence[NonNegativeInt] = (),
        wraps: Sequence[Angle] = (),
    ) -> None:
        self.anchor, self.columns, self.absolute, self.wraps = anchor, columns, absolute, wraps

    def check(self, obs: Observations, action_dim: int) -> None:
        self.require_key(obs, self.anchor)
        width = obs[self.anchor][0, 0].numel()
        require(
            (self.columns or width) <= min(width, action_dim),
            f"'{self.anchor}' has {width} columns and the action has {action_dim}. Set the `columns` of "
            f"relative_actions to how many leading ones they share, at most {min(width, action_dim)}.",
        )
        self.require_action_columns(action_dim, [*self.absolute, *(column for column, _, _ in self.wraps)])

    def declare(self, robot: RobotSpec, columns: list[ActionColumn]) -> list[ActionColumn]:
        for column, period, middle in self.wraps:
            columns[column].declare_angle(period, middle)
        return columns

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        return _wrapped(actions - self._offset(actions, obs), [(n, period, 0) for n, period, _ in self.wraps])

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        return _wrapped(actions + self._offset(actions, obs), self.wraps)

    def _offset(self, actions: Tensor, obs: Observations) -> Tensor:
        columns = range(self.columns or obs[self.anchor].shape[2:].numel())
        return _readings([(n, self.anchor, n, 1.0) for n in columns if n not in self.absolute], actions, obs)


def _wrapped(values: Tensor, angles: Sequence[Angle]) -> Tensor:
    """With each angle within half a period of its middle."""
    if not angles:
        return values
    columns = list(values.unbind(-1))
    for column, period, middle in angles:
        columns[column] = columns[column] - period * ((columns[column] - middle) / period).round()
    return torch.stack(columns, dim=-1)


@TRANSFORMS.register("relative_pose")
class RelativePose(Transform):
    """Expresses a commanded pose in the frame of the end effector's newest pose. It comes after `rotation_6d`.

    The pose is the action's nine columns from `start`: position, then 6D rotation. The rest, such as a
    gripper, stay as they are. `position` (3) and `rotation` (6) name the observed pose.

    With `observations`, its history becomes relative too, so that the policy knows no origin. `others` are further
    poses, such as a second gripper's, that it also sees in this frame.
    """

    def __init__(
        self,
        position: str,
        rotation: str,
        start: NonNegativeInt = 0,
        observations: bool = False,
        others: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.position, self.rotation, self.start = position, rotation, start
        self.observed = {(position, rotation): ""} if observations else {}
        self.observed |= dict.fromkeys(others, f" from {position}")

    def check(self, obs: Observations, action_dim: int) -> None:
        self.require_key(obs, self.position, 3)
        for key in (self.rotation, *(key for pose in self.observed for key in pose)):
            self.require_key(obs, key)
        require(
            obs[self.rotation].shape[2:] == (6,) and self.start + 9 <= action_dim,
            f"relative_pose needs 6D rotations in '{self.rotation}' and in the action, from its column "
            f"{self.start + 3}. Put rotation_6d before it.",
        )

    def declare(self, robot: RobotSpec, columns: list[ActionColumn]) -> list[ActionColumn]:
        """A pose with no origin has no range, and its axes may point anywhere."""
        if (self.position, self.rotation) in self.observed:
            xyz = columns[self.start : self.start + 3]
            speed = math.hypot(*(each.max_step or 0 for each in xyz)) or None
            for each in xyz:
                each.kind, each.low, each.high, each.max_step, each.values = "position", None, None, speed, []
                each.gain, each.offset = 1.0, 0.0
                each.max_lead = each.tolerance = None
        return columns

    def observe(self, obs: Observations) -> Observations:
        (origin, frame), relative = self._frame(obs), {}
        for (position, rotation), suffix in self.observed.items():
            relative[position + suffix] = (frame.mT @ (obs[position][..., None] - origin))[..., 0]
            relative[rotation + suffix] = to_6d(frame.mT @ from_6d(obs[rotation]))
        return obs | relative

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        (origin, frame), (position, rotation) = self._frame(obs), self._pose(actions)
        return self._with_pose(actions, frame.mT @ (position - origin), frame.mT @ rotation)

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        (origin, frame), (position, rotation) = self._frame(obs), self._pose(actions)
        return self._with_pose(actions, frame @ position + origin, frame @ rotation)

    def _frame(self, obs: Observations) -> tuple[Tensor, Tensor]:
        """(B,1,3,1) and (B,1,3,3)."""
        return obs[self.position][:, -1:, :, None], from_6d(obs[self.rotation][:, -1:])

    def _pose(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        pose = actions[..., self.start : self.start + 9]
        return pose[..., :3, None], from_6d(pose[..., 3:])

    def _with_pose(self, actions: Tensor, position: Tensor, rotation: Tensor) -> Tensor:
        before, after = actions[..., : self.start], actions[..., self.start + 9 :]
        return torch.cat([before, position[..., 0], to_6d(rotation), after], dim=-1)
