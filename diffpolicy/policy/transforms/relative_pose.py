import math
from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.rotations import from_6d, to_6d
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy.utils.errors import require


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
