from collections.abc import Sequence

import torch
from pydantic import PositiveFloat
from torch import Tensor

from diffpolicy.data.windows import Observations
from diffpolicy.envs.pusht.transforms.plane import PlanarTransform, per_row, rotate, with_xy
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.transfers import upload


@TRANSFORMS.register("planar_frame")
class PlanarFrame(PlanarTransform):
    """Expresses points, poses and actions in the frame of the newest value of the pose `origin`.

    A pose becomes x, y, cosine and sine, and then its offset and angle again as asinh(value / fine),
    which keeps the last small error visible beside large ones. With `keep_world`, the policy also
    sees where the frame itself lies, which matters when there are walls.
    """

    def __init__(
        self,
        origin: str,
        fine_length: PositiveFloat,
        fine_angle: PositiveFloat,
        keep_world: bool,
        points: Sequence[str] = (),
        poses: Sequence[str] = (),
    ) -> None:
        self.origin, self.points, self.poses = origin, points, list(dict.fromkeys([origin, *poses]))
        self.fine, self.keep_world = torch.tensor([fine_length, fine_length, fine_angle]), keep_world

    def observe(self, obs: Observations) -> Observations:
        local = {key: self.encode(obs[key], obs) for key in self.points}
        for key in self.poses:
            xy = self.encode(obs[key][..., :2], obs)
            turn = obs[key][..., 2:] - per_row(obs[self.origin][:, -1, 2:], xy)
            turn = (turn + torch.pi) % (2 * torch.pi) - torch.pi
            magnified = torch.asinh(torch.cat([xy, turn], dim=-1) / upload(self.fine, xy))
            local[key] = torch.cat([xy, turn.cos(), turn.sin(), magnified], dim=-1)
        if self.keep_world:
            xy, angle = obs[self.origin].split([2, 1], dim=-1)
            local[f"{self.origin}_in_world"] = torch.cat([xy, angle.cos(), angle.sin()], dim=-1)
        return obs | local

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        frame = per_row(obs[self.origin][:, -1], actions)
        return with_xy(actions, rotate(actions[..., :2] - frame[..., :2], -frame[..., 2]))

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        frame = per_row(obs[self.origin][:, -1], actions)
        return with_xy(actions, rotate(actions[..., :2], frame[..., 2]) + frame[..., :2])
