"""Finds labelled points in the frames of a camera that looks straight at a plane.

Axes: B batch, N points, P places on the feature map. Image coordinates run from -1 to 1, x then y.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from diffpolicy.models.encoders.camera import conv_layer, pixel_values

VOTE_REACH = 0.05  # of an offset of 1, in image coordinates
STRAY_VOTE_WEIGHT = 0.2
MAX_SHIFT = 4  # pixels: the usual total stride, past which convolutions shift by themselves


class PointLocator(nn.Module):
    """Each place votes for where each point is, and a heat map weighs the votes.

    Votes resolve a small fraction of a pixel, which the heat map alone does not. `view` gives the
    frame's top left and bottom right corners in the points' units.
    """

    center: Tensor
    half_view: Tensor

    def __init__(
        self, points: int, view: Sequence[Sequence[float]], channels: Sequence[int], strides: Sequence[int]
    ) -> None:
        super().__init__()
        top_left, bottom_right = torch.tensor(view)
        self.register_buffer("center", (top_left + bottom_right) / 2, persistent=False)
        self.register_buffer("half_view", (bottom_right - top_left) / 2, persistent=False)
        widths = pairwise([3, *channels])
        self.layers = nn.ModuleList(conv_layer(*pair, stride) for pair, stride in zip(widths, strides, strict=True))
        self.heat = nn.Conv2d(channels[-1], points, 1)
        self.offsets = nn.Conv2d(channels[-1], 2 * points, 1)
        # Rendering or calibration displaces the picture a little, and that does not turn with it.
        self.displacement = nn.Parameter(torch.zeros(2))

    def forward(self, frames: Tensor) -> Tensor:
        """uint8 frames (B,T,3,H,W) -> points (B,T,N,2) in their own units."""
        weights_BNP, votes_BNP2 = self._vote(frames.flatten(0, 1))
        found = (weights_BNP[..., None] * votes_BNP2).sum(-2) + VOTE_REACH * self.displacement
        return (found * self.half_view + self.center).unflatten(0, frames.shape[:2])

    def in_image(self, points: Tensor) -> Tensor:
        return (points - self.center) / self.half_view - VOTE_REACH * self.displacement

    def errors(self, frames: Tensor, points: Tensor, draws: Tensor | None) -> Tensor:
        """(B,) distances from `points` (B,N,2). Uniform `draws` (B,3) turn and shift frames and points alike."""
        targets = self.in_image(points)
        if draws is not None and len(frames):
            moved = [_move(*row) for row in zip(frames, targets, draws.tolist(), strict=True)]
            frames, targets = (torch.stack(part) for part in zip(*moved, strict=True))
        weights_BNP, votes_BNP2 = self._vote(frames)
        misses_BNP2 = votes_BNP2 - targets[:, :, None]
        miss = (weights_BNP[..., None] * misses_BNP2).sum(-2).norm(dim=-1)
        stray = (weights_BNP * misses_BNP2.norm(dim=-1)).sum(-1)
        return (miss + STRAY_VOTE_WEIGHT * stray).mean(-1)

    def _vote(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        maps = pixel_values(frames)
        for layer in self.layers:
            output = layer(maps)
            maps = maps + output if output.shape[1:] == maps.shape[1:] else output
        rows, columns = ((torch.arange(size, device=maps.device) * 2 + 1) / size - 1 for size in maps.shape[-2:])
        places_P2 = torch.cartesian_prod(rows, columns).flip(-1)
        offsets_BNP2 = self.offsets(maps).float().flatten(2).unflatten(1, (self.heat.out_channels, 2)).mT
        return self.heat(maps).float().flatten(2).softmax(-1), places_P2 + VOTE_REACH * offsets_BNP2


def _move(frame: Tensor, points: Tensor, draw: list[float]) -> tuple[Tensor, Tensor]:
    """Turn a frame (3,H,W) and its points by quarters (halves unless it is square), then shift them."""
    height, width = frame.shape[-2:]
    quarters = int(draw[0] * 4) if height == width else 2 * int(draw[0] * 2)
    for _ in range(quarters):
        points = torch.stack([points[:, 1], -points[:, 0]], dim=-1)
    right, down = (int(value * (2 * MAX_SHIFT + 1)) - MAX_SHIFT for value in draw[1:])
    shift = points.new_tensor([2 * right / width, 2 * down / height])
    return frame.rot90(quarters, (-2, -1)).roll((down, right), (-2, -1)), points + shift
