"""Finds labelled points in the frames of a camera that looks straight at a plane.

Axes: B batch, N points, P places on the feature map. Image coordinates run from -1 to 1, x then y.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from diffpolicy.config.design import Widths
from diffpolicy.core import pad_axes
from diffpolicy.core.images import crop_rows
from diffpolicy.data.windows import Batch, Observations, Windows
from diffpolicy.models.encoders.camera import conv_layer, pixel_values
from diffpolicy.policy.objectives.objective import Objective
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import OBJECTIVES
from diffpolicy.utils.errors import require
from diffpolicy.utils.random import BatchRandom

VOTE_REACH = 0.05  # of an offset of 1, in image coordinates
STRAY_VOTE_WEIGHT = 0.2
MAX_SHIFT = 4  # pixels: the usual total stride, past which convolutions shift by themselves


@OBJECTIVES.register("locator")
class Locator(Objective):
    """The policy trains on the recorded points, and acts on the ones that are found.

    Each place votes for where each point is, and a heat map weighs the votes. Votes resolve a small fraction of a
    pixel, which the heat map alone does not.
    """

    center: Tensor
    half_view: Tensor

    def __init__(
        self,
        key: str,  # the points, (N, 2)
        camera: str,
        view: tuple[tuple[float, float], tuple[float, float]],  # the frame's top left and bottom right, in their units
        channels: Annotated[Widths, Field(min_length=1)] = [16, 32, 32, 32, 32],  # noqa: B006
        strides: Sequence[Annotated[int, Field(ge=1, le=8)]] = (2, 2, 1, 1, 1),
        every: PositiveInt = 1,  # one sample in so many brings its frame
    ) -> None:
        super().__init__()
        require(len(channels) == len(strides), "locator.channels and locator.strides need an entry per layer.")
        require(all(a != b for a, b in zip(*view, strict=True)), "locator.view needs two opposite corners.")
        self.key, self.camera, self.channels, self.strides, self.every = key, camera, channels, strides, every
        self.labels, self.provides, self.consumes = [key], [key], [camera]
        top_left, bottom_right = torch.tensor(view)
        self.register_buffer("center", (top_left + bottom_right) / 2, persistent=False)
        self.register_buffer("half_view", (bottom_right - top_left) / 2, persistent=False)

    def build(self, spec: PolicySpec, feature_dims: Mapping[str, int]) -> None:
        key, camera, shape = self.key, self.camera, spec.labels[self.key]
        require(camera in spec.cameras, f"locator.camera={camera} is not among the cameras {list(spec.cameras)}.")
        require(key not in spec.auxiliary["keys"], f"'{key}' is located, so take it out of auxiliary.keys.")
        require(len(shape) == 2 and shape[1] == 2, f"locator.key={key} must be points (N, 2), not {shape}.")
        require(
            spec.obs_steps[camera] == spec.policy.history_steps and not spec.image.letterbox,
            "A locator reads every observation step and the whole frame. Set image.history=null image.letterbox=false.",
        )
        self.add_layers(points=shape[0])

    def add_layers(self, points: int) -> None:
        widths = zip(pairwise([3, *self.channels]), self.strides, strict=True)
        self.layers = nn.ModuleList(conv_layer(*pair, stride) for pair, stride in widths)
        self.heat = nn.Conv2d(self.channels[-1], points, 1)
        self.offsets = nn.Conv2d(self.channels[-1], 2 * points, 1)
        # Rendering or calibration displaces the image a little, and that does not turn with it.
        self.displacement = nn.Parameter(torch.zeros(2))

    def warnings(self, spec: PolicySpec) -> Iterator[str]:
        image = spec.image
        is_customised = spec.encoder["name"] != "causal_video" or image.crop or image.shift or image.colour_jitter
        if len(spec.cameras) == 1 and is_customised:
            yield "The locator reads the only camera, so the encoder and the augmentation under `image` go unused."

    def read(self, windows: Windows, indices: Tensor) -> Observations:
        newest_B1 = windows.frame_numbers(indices[:: self.every])[0][:, windows.history_steps - 1, None]
        return {key: windows.observed[key].table.gather(newest_B1)[:, 0] for key in (self.camera, self.key)}

    def loss(self, batch: Batch, rows: slice, features: Observations, random: BatchRandom | None) -> Tensor:
        start, stop, _ = rows.indices(len(batch.actions))
        own = slice(-(-start // self.every), -(-stop // self.every))  # of the samples that bring a frame
        frames, points = (batch.extras[key][own].to(self.center.device) for key in (self.camera, self.key))
        draws = random.rand(3)[-start % self.every :: self.every] if random else None
        return self.errors(frames, points, draws).sum() / len(batch.extras[self.key])

    def observe(self, obs: Observations) -> Observations:
        return {self.key: self(obs[self.camera])}

    def keypoints(self, obs: Observations) -> Observations:
        return {self.camera: self.in_image(self(obs[self.camera][:, -1:]))[:, 0]}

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
            frames, targets = _move(frames, targets, draws.to(frames.device))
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


def _move(frames: Tensor, points: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Turn each frame (B,3,H,W) and its points by quarters (halves unless it is square), then shift them."""
    height, width = frames.shape[-2:]
    turns = range(0, 4, 1 if height == width else 2)
    x, y = points.unbind(-1)
    turned = [torch.stack(xy, dim=-1) for xy in ((x, y), (y, -x), (-x, -y), (-y, x))]
    chosen = (draws[:, 0] * len(turns)).long(), torch.arange(len(frames), device=frames.device)
    frames = torch.stack([frames.rot90(quarters, (-2, -1)) for quarters in turns])[chosen]
    points = torch.stack([turned[quarters] for quarters in turns])[chosen]
    # In integers, since a product of floats may round up to the next pixel.
    right, down = ((draws[:, 1:] * 2**24).long() * (2 * MAX_SHIFT + 1) // 2**24 - MAX_SHIFT).unbind(-1)
    wrapped = pad_axes(frames, dict.fromkeys((-2, -1), (MAX_SHIFT, MAX_SHIFT)), mode="circular")
    shift = torch.stack([2 * right / width, 2 * down / height], dim=-1)[:, None]
    return crop_rows(wrapped, MAX_SHIFT - down, MAX_SHIFT - right, (height, width)), points + shift
