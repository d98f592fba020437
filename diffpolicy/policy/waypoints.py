"""From the network's waypoints to an action for each step. Axes: B batch, H horizon, N future steps, A action."""

import torch
from torch import Tensor, nn

from diffpolicy.config.design import PolicyDesign
from diffpolicy.policy.transforms.rotations import from_6d, from_matrix, to_6d, to_matrix
from diffpolicy.robot import RobotSpec
from diffpolicy_client.robot import Robot


class Interpolation(nn.Module):
    """Linear, but joints are also smoothed, and a discrete column takes its nearest waypoint's value.

    The smoothing looks as far ahead in the plan as back, so it delays nothing.
    """

    linear: Tensor
    smooth: Tensor
    nearest: Tensor
    is_smoothed: Tensor
    is_discrete: Tensor
    period: Tensor

    def __init__(self, design: PolicyDesign, robot: RobotSpec) -> None:
        super().__init__()
        settings, smoothing = design.policy, design.continuity.smoothing
        self._first, self._rotations = settings.first_action, robot.rotations
        self._wraps = any(each.wrap for each in robot.columns)
        self._is_needed = settings.waypoint_stride > 1 or smoothing > 0
        if not self._is_needed:
            return
        times = torch.arange((settings.horizon - 1) * settings.waypoint_stride + 1) / settings.waypoint_stride
        linear = (1 - (times[:, None] - torch.arange(settings.horizon)).abs()).clamp(min=0)
        future = slice(self._first * settings.waypoint_stride, None)
        buffers = {
            "linear": linear[future],
            "smooth": _smoothed(linear, smoothing)[future],
            "nearest": (times[future] + 0.5).long(),
            "is_smoothed": torch.tensor(Robot(robot.model_dump()).join_shares > 0),
            "is_discrete": torch.tensor([each.kind == "discrete" or len(each.values) == 2 for each in robot.columns]),
            "period": torch.tensor([each.wrap.period if each.wrap else 0.0 for each in robot.columns]),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, waypoints: Tensor) -> Tensor:
        """(B,H,A) in the dataset's units -> (B,N,A), from the newest observation on."""
        if not self._is_needed:
            return waypoints[:, self._first :]
        start = waypoints[:, :1]  # offsets from it keep their precision, however far away the origin is
        offsets = waypoints - start
        if self._wraps:
            changes = shortest(waypoints[:, 1:] - waypoints[:, :-1], self.period)
            offsets = torch.cat([offsets[:, :1], changes.cumsum(1)], dim=1)
        chunk = start + torch.where(self.is_smoothed, self.smooth @ offsets, self.linear @ offsets)
        chunk = torch.where(self.is_discrete, waypoints[:, self.nearest], chunk)
        for rotation in self._rotations:
            first, stop = rotation.start, rotation.columns.stop
            between = self.linear @ to_6d(to_matrix(waypoints[..., first:stop], rotation.format))
            turns = from_matrix(from_6d(between), rotation.format)
            chunk = torch.cat([chunk[..., :first], turns, chunk[..., stop:]], dim=-1)
        return chunk


def shortest(changes: Tensor, period: Tensor) -> Tensor:
    """Angles go the short way round. A period of 0 is for a column that does not wrap."""
    return changes - period * (changes / period.where(period > 0, 1.0)).round()


def _smoothed(paths: Tensor, steps: float) -> Tensor:
    """By a Whittaker smoother, which keeps straight lines and flattens wiggles shorter than about `steps`."""
    identity = torch.eye(len(paths), dtype=torch.float64)
    bends = identity.diff(n=2, dim=0)
    return torch.linalg.solve(identity + steps**4 * bends.T @ bends, paths.double()).float()
