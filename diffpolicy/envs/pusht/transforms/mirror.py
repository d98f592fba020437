import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.envs.pusht.transforms.plane import PlanarTransform, with_xy
from diffpolicy.policy.transforms.transform import row_chooser
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require
from diffpolicy.utils.transfers import upload


@TRANSFORMS.register("mirror")
class Mirror(PlanarTransform):
    """Reflects half of the training samples in a line that maps the task onto itself.

    The line passes `through` a point, at `line_degrees` from the x axis. A body with a pose must be
    symmetric about its own axis at `body_degrees`; its mirrored angle lies in [0, 2 pi). Cameras must
    be centred on the line, with x to the right and y down.
    """

    def __init__(
        self,
        through: tuple[float, float],
        line_degrees: float,
        body_degrees: float = 0.0,
        points: Sequence[str] = (),
        poses: Sequence[str] = (),
    ) -> None:
        self.through, self.line_degrees = torch.tensor(through), line_degrees % 180
        self.points, self.poses = points, poses
        cos, sin = math.cos(2 * math.radians(line_degrees)), math.sin(2 * math.radians(line_degrees))
        self.reflection = torch.tensor([[cos, sin], [sin, -cos]])
        self.angle_sum = 2 * math.radians(line_degrees - body_degrees)

    def augment(self, batch: Batch, generator: torch.Generator) -> Batch:
        require(not batch.others, f"mirror cannot reflect {list(batch.others)}. Drop it, or change data.obs_keys.")
        choose = row_chooser(batch, 0.5, generator)

        def mirror(obs: Observations) -> Observations:
            points = {key: choose(self._points(obs[key]), obs[key]) for key in self.points}
            return obs | points | {key: choose(self._poses(obs[key]), obs[key]) for key in self.poses}

        return replace(
            batch,
            vectors=mirror(batch.vectors),
            final_obs=batch.final_obs and mirror(batch.final_obs),
            frames={key: choose(self._frames(frames), frames) for key, frames in batch.frames.items()},
            actions=choose(self._points(batch.actions), batch.actions),
        )

    def _points(self, values: Tensor) -> Tensor:
        through = upload(self.through, values)
        return with_xy(values, (values[..., :2] - through) @ upload(self.reflection, values) + through)

    def _poses(self, poses: Tensor) -> Tensor:
        return torch.cat([self._points(poses[..., :2]), (self.angle_sum - poses[..., 2:]) % (2 * math.pi)], dim=-1)

    def _frames(self, frames: Tensor) -> Tensor:
        if self.line_degrees in (0, 90):
            return frames.flip(-1 if self.line_degrees else -2)
        require(
            self.line_degrees in (45, 135) and frames.shape[-1] == frames.shape[-2],
            "Cameras can be mirrored at 0 or 90 degrees, and square ones at 45 or 135 too. Drop the mirror.",
        )
        return frames.mT if self.line_degrees == 45 else frames.flip(-1, -2).mT
