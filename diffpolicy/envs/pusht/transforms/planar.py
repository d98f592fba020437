"""Transforms of points (x, y) and poses (x, y, angle in radians) in the plane."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import PositiveFloat
from torch import Tensor

from diffpolicy.data.windows import Batch, Observations
from diffpolicy.policy.transforms.transform import Transform, row_chooser
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require
from diffpolicy.utils.transfers import upload


def rotate(points: Tensor, angle: Tensor) -> Tensor:
    """Points (...,2) about the origin; `angle` broadcasts against (...)."""
    x, y = points.unbind(-1)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)


def _per_row(values: Tensor, like: Tensor) -> Tensor:
    """(B,W) -> (B,1,...,1,W), to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 2), values.shape[-1])


def _with_xy(values: Tensor, xy: Tensor) -> Tensor:
    """`values` with its first two columns replaced."""
    return xy if values.shape[-1] == 2 else torch.cat([xy, values[..., 2:]], dim=-1)


class PlanarTransform(Transform):
    """Acts on the named points and poses, and on the first two action columns as a point."""

    points: Sequence[str]
    poses: Sequence[str]

    def check(self, obs: Observations, action_dim: int) -> None:
        require(action_dim >= 2, f"The transform {type(self).__name__} needs actions that start with x and y.")
        for key in self.points:
            self.require_key(obs, key, 2)
        for key in self.poses:
            self.require_key(obs, key, 3)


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
            turn = obs[key][..., 2:] - _per_row(obs[self.origin][:, -1, 2:], xy)
            turn = (turn + torch.pi) % (2 * torch.pi) - torch.pi
            magnified = torch.asinh(torch.cat([xy, turn], dim=-1) / upload(self.fine, xy))
            local[key] = torch.cat([xy, turn.cos(), turn.sin(), magnified], dim=-1)
        if self.keep_world:
            xy, angle = obs[self.origin].split([2, 1], dim=-1)
            local[f"{self.origin}_in_world"] = torch.cat([xy, angle.cos(), angle.sin()], dim=-1)
        return obs | local

    def encode(self, actions: Tensor, obs: Observations) -> Tensor:
        frame = _per_row(obs[self.origin][:, -1], actions)
        return _with_xy(actions, rotate(actions[..., :2] - frame[..., :2], -frame[..., 2]))

    def decode(self, actions: Tensor, obs: Observations) -> Tensor:
        frame = _per_row(obs[self.origin][:, -1], actions)
        return _with_xy(actions, rotate(actions[..., :2], frame[..., 2]) + frame[..., :2])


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
        return _with_xy(values, (values[..., :2] - through) @ upload(self.reflection, values) + through)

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


@TRANSFORMS.register("pose_from_points")
class PoseFromPoints(Transform):
    """Replaces a rigid body's keypoints (N,2) by the pose that lays `template` on them, in least squares."""

    def __init__(self, key: str, into: str, template: list[tuple[float, float]]) -> None:
        require(len(template) >= 2, "pose_from_points needs a template of two or more points.")
        self.key, self.into, self.template = key, into, torch.tensor(template)

    def check(self, obs: Observations, action_dim: int) -> None:
        self.require_key(obs, self.key, 2)
        shape, expected = tuple(obs[self.key].shape[2:]), tuple(self.template.shape)
        require(shape == expected, f"'{self.key}' has shape {shape}, but the template of its points has {expected}.")

    def observe(self, obs: Observations) -> Observations:
        rest = dict(obs)
        points_BTN2 = rest.pop(self.key)
        template = upload(self.template, points_BTN2)
        center = points_BTN2.mean(dim=-2)
        x, y = (points_BTN2 - center[..., None, :]).unbind(-1)
        template_x, template_y = (template - template.mean(dim=0)).unbind(-1)
        angle = torch.atan2((template_x * y - template_y * x).sum(-1), (template_x * x + template_y * y).sum(-1))
        origin = center - rotate(template.mean(dim=0), angle)
        return rest | {self.into: torch.cat([origin, angle[..., None] % (2 * torch.pi)], dim=-1)}


@TRANSFORMS.register("goal")
class Goal(Transform):
    """Adds the observation `into`: the value that `key` should reach.

    With `hindsight`, training takes each demonstration to have aimed at wherever it ended, which turns
    sloppy endings into exact ones. Prediction always aims at `value`.
    """

    def __init__(self, key: str, into: str, value: list[float], hindsight: bool) -> None:
        self.key, self.into, self.value = key, into, torch.tensor(value)
        self.needs_final_obs = hindsight

    def check(self, obs: Observations, action_dim: int) -> None:
        self.require_key(obs, self.key, len(self.value))
        require(self.into not in obs, f"The goal would replace the observation '{self.into}'. Give it another name.")

    def augment(self, batch: Batch, generator: torch.Generator) -> Batch:
        if not self.needs_final_obs:
            return batch
        goal = batch.final_obs[self.key].expand_as(batch.vectors[self.key])
        return replace(batch, vectors=batch.vectors | {self.into: goal})

    def observe(self, obs: Observations) -> Observations:
        if self.into in obs:  # set by hindsight
            return obs
        return obs | {self.into: upload(self.value, obs[self.key]).expand_as(obs[self.key])}
