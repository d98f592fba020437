"""The interface of a further loss. Axes: B batch, T observation steps, F features."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from diffpolicy.data.windows import Batch, Observations, Windows
from diffpolicy.policy.normalizer import Normalizer
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.random import BatchRandom


class Objective(nn.Module):
    """The constructor only notes its settings; `build` makes the layers. A subclass gives `loss` or `perturb`."""

    labels: Sequence[str] = ()
    """Vectors that training reads for it, and the robot does not have."""
    provides: Sequence[str] = ()
    """Those of the labels that the policy observes: as recorded in training, and from `observe` at inference."""
    consumes: Sequence[str] = ()
    """Observations that `observe` reads, in place of an encoder."""
    heat_maps: Sequence[str] = ()
    """Cameras whose heat maps `loss` finds among the features, as `ObservationEncoder.encode` names them."""
    normalizers: Mapping[str, Normalizer] = {}
    """By label. They are fitted along with the policy's."""
    is_inherited = True
    """Whether fine-tuning may keep its weights."""

    def build(self, spec: PolicySpec, feature_dims: Mapping[str, int]) -> None:
        """`feature_dims` has F for each encoded observation."""

    def warnings(self, spec: PolicySpec) -> Iterator[str]:
        yield from ()

    def read(self, windows: Windows, indices: Tensor) -> Observations:
        """What it needs in `batch.extras`."""
        return {}

    def perturb(self, inputs: Observations, encoded: Observations, random: BatchRandom) -> Tensor | float:
        """May replace normalised `inputs`, or frozen cameras' `encoded` features. Returns a share of loss, as below."""
        return 0.0

    def loss(self, batch: Batch, rows: slice, features: Observations, random: BatchRandom | None) -> Tensor | float:
        """The share of the whole `batch`'s loss that falls on `rows`, whose `features` (B,T,F) are given."""
        return 0.0

    def observe(self, obs: Observations) -> Observations:
        return {}

    def keypoints(self, obs: Observations) -> Observations:
        """For overlays: what it sees in each camera that it consumes, (B,K,2) from -1 to 1."""
        return {}
