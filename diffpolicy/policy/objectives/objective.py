"""The interface of a further loss. Axes: B batch, T observation steps, F features."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from diffpolicy.data.windows import Batch, Observations, Windows
from diffpolicy.policy.normalizer import Normalizer
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.random import BatchRandom


class Objective(nn.Module):
    """The constructor only notes its settings; `build` makes the layers. A subclass must give `loss`."""

    labels: Sequence[str] = ()
    """Vectors that training reads for it, and the robot does not have."""
    provides: Sequence[str] = ()
    """Those of the labels that the policy observes: as recorded in training, and from `observe` at inference."""
    consumes: Sequence[str] = ()
    """Observations that `observe` reads, in place of an encoder."""
    heat_maps: Sequence[str] = ()
    """Cameras whose heat maps `loss` finds among the features, as `ObservationEncoder.encode` names them."""
    compiles = False
    """Whether `loss` draws no random numbers and reads nothing from the CPU, so that `train.compile` takes it in."""
    normalizers: Mapping[str, Normalizer] = {}
    """By label. They are fitted along with the policy's."""

    def build(self, spec: PolicySpec, feature_dims: Mapping[str, int]) -> None:
        """`feature_dims` has F for each encoded observation."""

    def warnings(self, spec: PolicySpec) -> Iterator[str]:
        yield from ()

    def read(self, windows: Windows, indices: Tensor) -> Observations:
        """What it needs in `batch.extras`."""
        return {}

    def loss(self, batch: Batch, rows: slice, features: Observations, random: BatchRandom | None) -> Tensor:
        """The share of the whole `batch`'s loss that falls on `rows`, whose `features` (B,T,F) are given."""
        raise NotImplementedError

    def observe(self, obs: Observations) -> Observations:
        return {}

    def keypoints(self, obs: Observations) -> Observations:
        """For overlays: what it sees in each camera that it consumes, (B,K,2) from -1 to 1."""
        return {}
