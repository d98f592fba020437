"""What camera encoders share. Axes: B batch, T frames, C channels, H height, W width, F features."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.core.fused.camera import keypoints, suits_keypoints
from diffpolicy.core.fused.frames import recolour, suits_frames
from diffpolicy.utils.errors import require

UNCHANGED = torch.tensor(
    [[1 / 127.5, 0, 0], [0, 1 / 127.5, 0], [0, 0, 1 / 127.5], *[[0] * 3] * 3, [-1] * 3], device="cpu"
)


class CameraEncoder(nn.Module):
    """Frames (B,T,3,H,W) in [-1, 1] -> features (B, steps, `features`) of the newest steps."""

    features: int
    steps: int

    def load_pretrained(self) -> None:
        """Called once, as a new run starts. The constructor must not need the network: loading a policy runs it."""

    def pretrained_parameters(self) -> Iterable[nn.Parameter]:
        """Those that train at `optimizer.pretrained_lr`."""
        return ()


class StreamingEncoder(CameraEncoder):
    """An encoder that mixes frames over time, and can also take them one by one."""

    def stream(self, frame: Tensor, state: Any) -> tuple[Tensor, Any]:
        """One frame (B,1,3,H,W) and the last state (None at first) -> what `forward` gives, and the next state.

        The first frame stands in for the history before it.
        """
        raise NotImplementedError


class SpatialSoftmax(nn.Module):
    """Feature maps (B,C,H,W) -> (B, 2 * keypoints): where each learnt heat map has its mass, x then y in [-1, 1]."""

    def __init__(self, channels: int, keypoints: int) -> None:
        super().__init__()
        self.heat = nn.Conv2d(channels, keypoints, 1)

    def forward(self, maps: Tensor) -> Tensor:
        require(
            min(maps.shape[-2:]) > 1,
            "The frames are so small that this encoder's last map has no room for keypoints. "
            "Raise image.resize or image.crop (resnet18 needs over 32 pixels a side), or use encoder=small_cnn.",
        )
        if suits_keypoints(maps_BHWC := maps.movedim(1, -1), self.heat):
            return keypoints(maps_BHWC, self.heat).flatten(1)
        attention = self.heat(maps).flatten(2).softmax(dim=-1)
        rows, columns = (torch.linspace(-1, 1, size, device=maps.device) for size in maps.shape[-2:])
        grid_xy = torch.cartesian_prod(rows, columns).flip(-1)
        return (attention @ grid_xy.to(attention.dtype)).flatten(1)

    def log_heat(self, maps: Tensor) -> Tensor:
        """(B,H,W,keypoints): the logarithm of each cell's share of a heat map."""
        logits = maps.movedim(1, -1).flatten(1, 2) @ self.heat.weight.flatten(1).T  # a bias changes no share
        return logits.float().log_softmax(dim=1).unflatten(1, maps.shape[-2:])


def group_norm(channels: int) -> nn.GroupNorm:
    """Groups of 16 channels where they divide, else one group."""
    return nn.GroupNorm(channels // 16 if channels % 16 == 0 else 1, channels)


def conv_layer(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, stride + 2, stride, padding=1, bias=False)
    return nn.Sequential(convolution, group_norm(outputs), nn.ReLU(inplace=True))


def pixel_values(frames: Tensor) -> Tensor:
    """uint8 (...,3,H,W) -> floats in [-1, 1], laid out channels last, which is how CPUs convolve fastest."""
    if suits_frames(frames):
        return recolour(frames, UNCHANGED.expand(len(frames), 7, 3))
    return (frames.movedim(-3, -1).contiguous().float() / 127.5 - 1).movedim(-1, -3)
