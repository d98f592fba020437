from pydantic import PositiveInt

from diffpolicy.data.windows import Observations
from diffpolicy.policy.transforms.transform import Transform
from diffpolicy.registry import TRANSFORMS


@TRANSFORMS.register("split")
class Split(Transform):
    """Cuts the vector `key` into named parts of the given widths, for later transforms to refer to."""

    def __init__(self, key: str, into: dict[str, PositiveInt]) -> None:
        self.key, self.into = key, into

    def check(self, obs: Observations, action_dim: int) -> None:
        self.require_key(obs, self.key, sum(self.into.values()))

    def observe(self, obs: Observations) -> Observations:
        rest = dict(obs)
        parts = rest.pop(self.key).split(list(self.into.values()), dim=-1)
        return rest | dict(zip(self.into, parts, strict=True))
