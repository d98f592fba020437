"""A camera encoder's layers and input, in the compiled kernel.

Axes: B batch, P planes (frames that a layer joins), H height, W width, C channels in, O channels out, K kernel.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from diffpolicy.core.fused.native import addresses, is_standard, kernel, refuse_second_derivative, suits_kernel

GROUP = 16


class ImageLayer(ctypes.Structure):
    """Mirrors `ImageLayer` in camera.cpp."""

    _fields_ = (
        *[(name, ctypes.c_int64) for name in ("batch", "planes", "height", "width", "channels")],
        *[(name, ctypes.c_int64) for name in ("rows", "columns", "outputs", "size", "stride")],
        ("epsilon", ctypes.c_double),
    )


def suits_image_layer(x_BPHWC: Tensor, weight_OCPKK: Tensor, norm: nn.GroupNorm) -> bool:
    outputs, channels = weight_OCPKK.shape[:2]
    return (
        suits_kernel((x_BPHWC, weight_OCPKK, norm.weight, norm.bias), products=x_BPHWC.numel() * outputs)
        and is_standard(norm)
        and outputs == norm.num_channels == GROUP * norm.num_groups
        and x_BPHWC.shape[-1] == channels
        and (channels % GROUP == 0 or not x_BPHWC.requires_grad)
    )


def image_layer(x_BPHWC: Tensor, weight_OCPKK: Tensor, stride: int, norm: nn.GroupNorm) -> Tensor:
    """`relu(norm(conv(x)))` as (B,H,W,O), with K - 1 pixels of replicate padding. Ask `suits_image_layer` first."""
    batch, planes, height, width, channels = x_BPHWC.shape
    if weight_OCPKK.shape[1:4] != (channels, planes, weight_OCPKK.shape[4]):  # the kernel trusts the shapes
        raise ValueError(f"A weight of shape {tuple(weight_OCPKK.shape)} does not fit {tuple(x_BPHWC.shape)}.")
    rows, columns = -(-height // stride), -(-width // stride)
    outputs, size = len(weight_OCPKK), weight_OCPKK.shape[-1]
    layer = ImageLayer(batch, planes, height, width, channels, rows, columns, outputs, size, stride, norm.eps)
    return _ImageLayer.apply(layer, *(t.contiguous() for t in (x_BPHWC, weight_OCPKK, norm.weight, norm.bias)))


class _ImageLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: ImageLayer, x: Tensor, weight: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
        y = x.new_empty(layer.batch, layer.rows, layer.columns, layer.outputs)
        standard, inverse_std = torch.empty_like(y), x.new_empty(layer.batch, layer.outputs)
        kernel().image_forward(ctypes.addressof(layer), *addresses(x, weight, gain, offset, standard, inverse_std, y))
        ctx.layer = layer
        ctx.save_for_backward(x, weight, gain, offset, standard, inverse_std)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, weight, *saved = ctx.saved_tensors
        dy, dx = dy.contiguous(), torch.empty_like(x) if ctx.needs_input_grad[1] else None
        sizes = [len(weight), len(weight), weight.numel()]
        dgain, doffset, dweight = x.new_empty(sum(sizes)).split(sizes)
        kernel().image_backward(ctypes.addressof(ctx.layer), *addresses(dy, x, weight, *saved, dx, dgain))
        return None, dx, dweight.view_as(weight), dgain, doffset


def suits_keypoints(maps_BHWC: Tensor, heat: nn.Conv2d) -> bool:
    return (
        suits_kernel((maps_BHWC, heat.weight, heat.bias), products=maps_BHWC.numel() * len(heat.weight))
        and heat.weight.shape[1:] == (maps_BHWC.shape[3], 1, 1)
        and len(heat.weight) % GROUP == maps_BHWC.shape[3] % GROUP == 0
    )


def keypoints(maps_BHWC: Tensor, heat: nn.Conv2d) -> Tensor:
    """(B, keypoints, 2): the mean x and y under the softmax of each heat map. Ask `suits_keypoints` first."""
    return _Keypoints.apply(maps_BHWC.contiguous(), heat.weight.contiguous(), heat.bias).mT


class _Keypoints(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        count, transposed = len(weight), weight.flatten(1).T.contiguous()
        attention, points = maps.new_empty(*maps.shape[:3], count), maps.new_empty(len(maps), 2, count)
        kernel().keypoints_forward(*maps.shape, count, *addresses(maps, transposed, attention, points))
        ctx.save_for_backward(maps, weight, attention, points)
        return points

    @staticmethod
    def backward(ctx: Any, dpoints: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        maps, weight, *saved = ctx.saved_tensors
        dpoints, dmaps, dweight = dpoints.contiguous(), torch.empty_like(maps), torch.empty_like(weight)
        kernel().keypoints_backward(*maps.shape, len(weight), *addresses(dpoints, maps, weight, *saved, dmaps, dweight))
        return dmaps, dweight, maps.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None  # a softmax ignores it


def suits_recolour(frames: Tensor) -> bool:
    is_plain = type(frames) is Tensor and frames.is_cpu and frames.dtype is torch.uint8
    return suits_kernel((), 0) and is_plain and frames.ndim == 5 and frames.shape[2] == 3


def recolour(frames: Tensor, mixes: Tensor) -> Tensor:
    """uint8 (B,T,3,H,W) -> floats within [-1, 1], laid out channels last.

    The rows of `mixes` (B,7,3) multiply a pixel's colours, the mean colours of its T frames, and 1.
    """
    batch, steps, _, height, width = frames.shape
    if suits_recolour(frames) and suits_kernel((mixes,), 0) and mixes.shape == (batch, 7, 3):
        frames, mixes, result = frames.contiguous(), mixes.contiguous(), mixes.new_empty(batch, steps, height, width, 3)
        kernel().recolour(batch, steps, height * width, *addresses(frames, mixes, result))
        return result.movedim(-1, 2)
    pixels_BN3 = frames.movedim(2, -1).flatten(1, 3).to(mixes.dtype)
    bias = torch.baddbmm(mixes[:, 6:], pixels_BN3.mean(dim=1, keepdim=True), mixes[:, 3:6])
    pixels_BN3 = torch.baddbmm(bias, pixels_BN3, mixes[:, :3]).clamp_(-1, 1)
    return pixels_BN3.unflatten(1, (steps, height, width)).movedim(-1, 2)
