"""A camera encoder's layers and keypoints, in the compiled kernel.

Axes: B batch, P planes (frames that a layer joins), H height, W width, C channels in, O channels out, K kernel.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffpolicy.core.fused.native import addresses, is_standard, kernel, refuse_second_derivative, suits_kernel

GROUP = 16


class ImageLayer(ctypes.Structure):
    """Mirrors `ImageLayer` in camera.cpp."""

    _fields_ = (
        *[(name, ctypes.c_int64) for name in ("planes", "height", "width", "channels")],
        *[(name, ctypes.c_int64) for name in ("rows", "columns", "outputs", "size", "stride", "in_bfloat16")],
        ("epsilon", ctypes.c_double),
        ("parameters", ctypes.c_void_p * 3),
    )


class Stage(NamedTuple):
    """`relu(norm(conv(x)))`, with K - 1 pixels of replicate padding."""

    weight_OCPKK: Tensor
    stride: int
    norm: nn.GroupNorm


def suits_image_layers(x_BPHWC: Tensor, stages: Sequence[Stage]) -> bool:
    parameters = [each for weight, _, norm in stages for each in (weight, norm.weight, norm.bias)]
    return (
        suits_kernel((x_BPHWC, *parameters), products=x_BPHWC.numel() * len(parameters[0]))
        and all(is_standard(norm) and len(w) == norm.num_channels == GROUP * norm.num_groups for w, _, norm in stages)
        and x_BPHWC.shape[-1] == parameters[0].shape[1]
        and (x_BPHWC.shape[-1] % GROUP == 0 or not x_BPHWC.requires_grad)
    )


def image_layers(x_BPHWC: Tensor, stages: Sequence[Stage], in_bfloat16: bool = False) -> Tensor:
    """One after another, as (B,H,W,O). Ask `suits_image_layers` first. Only products are ever `in_bfloat16`."""
    (_, planes, height, width, channels), layers, parameters = x_BPHWC.shape, [], list[Tensor]()
    for weight, stride, norm in stages:
        rows, columns, outputs, size = -(-height // stride), -(-width // stride), len(weight), weight.shape[-1]
        if weight.shape[1:4] != (channels, planes, size):  # the kernel trusts the shapes
            raise ValueError(f"A weight of shape {tuple(weight.shape)} does not fit {planes=} and {channels=}.")
        parameters += [norm.weight.contiguous(), norm.bias.contiguous(), weight.contiguous()]
        shape = planes, height, width, channels, rows, columns, outputs, size, stride
        layers.append(ImageLayer(*shape, in_bfloat16, norm.eps))
        planes, height, width, channels = 1, rows, columns, outputs
    return _ImageLayers.apply(layers, x_BPHWC.contiguous(), *parameters)


class _ImageLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: list[ImageLayer], x: Tensor, *parameters: Tensor) -> Tensor:
        y = x.new_empty(len(x), layers[-1].rows, layers[-1].columns, layers[-1].outputs)
        saved = x.new_empty(len(x), sum((each.rows * each.columns + 1) * each.outputs for each in layers))
        kernel().image_forward(_array(layers, parameters), len(layers), len(x), *addresses(x, saved, y))
        ctx.layers = layers
        ctx.save_for_backward(x, saved, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, saved, *parameters = ctx.saved_tensors
        dy, dx = dy.contiguous(), torch.empty_like(x) if ctx.needs_input_grad[1] else None
        sizes = [each.numel() for each in parameters]
        gradients = x.new_empty(sum(sizes))
        layers = _array(ctx.layers, parameters)
        kernel().image_backward(layers, len(layers), len(x), *addresses(dy, x, saved, dx, gradients))
        return None, dx, *(each.view_as(like) for each, like in zip(gradients.split(sizes), parameters, strict=True))


def _array(layers: list[ImageLayer], parameters: Sequence[Tensor]) -> Any:
    array = (ImageLayer * len(layers))(*layers)
    for number, layer in enumerate(array):
        layer.parameters[:] = addresses(*parameters[3 * number : 3 * number + 3])
    return array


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
