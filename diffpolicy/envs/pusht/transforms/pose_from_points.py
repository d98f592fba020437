import torch

from diffpolicy.data.windows import Observations
from diffpolicy.envs.pusht.transforms.plane import rotate
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS
from diffpolicy.utils.errors import require
from diffpolicy.utils.transfers import upload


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
