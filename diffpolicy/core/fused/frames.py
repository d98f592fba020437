"""Changes to uint8 frames (B,T,3,H,W): in the compiled kernel on a CPU, and in plain PyTorch elsewhere."""

import torch
from torch import Tensor

from diffpolicy.core.fused.native import addresses, kernel, suits_kernel

ALIKE, UNLIKE = 30, 55  # levels from a colour, within which a pixel is wholly repainted, or at all


def suits_frames(frames: Tensor) -> bool:
    is_plain = type(frames) is Tensor and frames.is_cpu and frames.dtype is torch.uint8
    return suits_kernel((), 0) and is_plain and frames.ndim == 5 and frames.shape[2] == 3


def shifted(frames: Tensor, shifts_B2: Tensor) -> Tensor:
    """Each row read from that far down and across, with copies of the edge beyond it. Ask `suits_frames` first."""
    batch, steps, _, height, width = frames.shape
    stored, shifts = frames.movedim(2, -1).contiguous(), shifts_B2.expand(batch, 2).long().contiguous()
    result = frames.new_empty(frames.shape)
    kernel().shift_frames(batch, steps, height, width, *addresses(stored, shifts, result))
    return result


def repaint(frames: Tensor, paint_B3HW: Tensor, colour_B3: Tensor, grain_B: Tensor, amount_B: Tensor) -> Tensor:
    """Covers the pixels of about that colour, by `amount_B`. How they differ from it shows through, times `grain_B`."""
    (batch, steps, _, height, width), tensors = frames.shape, (paint_B3HW, colour_B3, grain_B, amount_B)
    shapes = [(batch, 3, height, width), (batch, 3), (batch,), (batch,)]
    if suits_frames(frames) and suits_kernel(tensors, 0) and [each.shape for each in tensors] == shapes:
        inputs, result = [each.contiguous() for each in (frames, *tensors)], frames.new_empty(frames.shape)
        kernel().repaint(batch, steps, height, width, *addresses(*inputs), ALIKE, UNLIKE, result.data_ptr())
        return result
    pixels = frames.to(paint_B3HW.dtype)
    grain = pixels - colour_B3[:, None, :, None, None]
    cover = grain.abs().amax(2, keepdim=True).sub_(UNLIKE).div_(ALIKE - UNLIKE).clamp_(0, 1)
    cover *= amount_B.view(-1, 1, 1, 1, 1)
    grain *= grain_B.view(-1, 1, 1, 1, 1)
    return pixels.lerp_(grain.add_(paint_B3HW[:, None]), cover).clamp_(0, 255).to(torch.uint8)


def recolour(frames: Tensor, mixes: Tensor) -> Tensor:
    """uint8 (B,T,3,H,W) -> floats within [-1, 1], laid out channels last.

    The rows of `mixes` (B,7,3) multiply a pixel's colours, the mean colours of its T frames, and 1.
    """
    batch, steps, _, height, width = frames.shape
    if suits_frames(frames) and suits_kernel((mixes,), 0) and mixes.shape == (batch, 7, 3):
        frames, mixes, result = frames.contiguous(), mixes.contiguous(), mixes.new_empty(batch, steps, height, width, 3)
        kernel().recolour(batch, steps, height * width, *addresses(frames, mixes, result))
        return result.movedim(-1, 2)
    pixels_BN3 = frames.movedim(2, -1).flatten(1, 3).to(mixes.dtype)
    bias = torch.baddbmm(mixes[:, 6:], pixels_BN3.mean(dim=1, keepdim=True), mixes[:, 3:6])
    pixels_BN3 = torch.baddbmm(bias, pixels_BN3, mixes[:, :3]).clamp_(-1, 1)
    return pixels_BN3.unflatten(1, (steps, height, width)).movedim(-1, 2)
