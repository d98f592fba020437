"""Channels-last convolutions that take in the steps after them. Axes: B batch, T time, C channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffpolicy.core.fused.geometry import Geometry
from diffpolicy.core.fused.native import describe_layer, is_standard, run_block, suits_kernel
from diffpolicy.core.fused.program import Value, trace_block
from diffpolicy.core.modes import PaddingMode, sequence_mode
from diffpolicy.core.padding import pad

MAX_FUSED_PRODUCTS = 1 << 20


class FusedConv1d(nn.Module):
    """Pad, convolve and optionally apply GroupNorm, Mish, FiLM and a residual, over (B,T,C).

    The length becomes T / stride, rounded up; or T * stride if `transposed`. `weight` and `bias` are those
    of `nn.Conv1d` or `nn.ConvTranspose1d`. If `causal`, all padding goes in front and each step is normalised
    by itself, so that no output depends on a later input.

    Float32 on a CPU runs in a compiled kernel; anything else, in PyTorch's own operations.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        mode: PaddingMode = "constant",
        causal: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        mode = sequence_mode(mode)
        margin = kernel_size - (stride if transposed else 1)
        if min(in_channels, out_channels, stride) < 1 or margin < 0:
            raise ValueError("Channels, kernel and stride must be positive, and kernel >= stride if transposed.")
        if causal and mode not in ("constant", "replicate"):
            raise ValueError(f"mode={mode!r} copies later steps to the front. Use 'constant' or 'replicate' if causal.")
        if transposed and mode != "constant":
            raise ValueError(f"A transposed convolution pads nothing, so it cannot use mode={mode!r}.")
        before = (0 if transposed else margin) if causal else margin // 2
        self.geometry = Geometry(kernel_size, stride, before, margin - before, mode, transposed)
        self.in_channels, self.out_channels, self.causal = in_channels, out_channels, causal
        initialised = (nn.ConvTranspose1d if transposed else nn.Conv1d)(in_channels, out_channels, kernel_size)
        assert initialised.bias is not None
        self.weight, self.bias = initialised.weight, initialised.bias
        self._weight_shape = self.weight.shape

    def forward(
        self,
        x: Tensor,
        norm: nn.GroupNorm | None = None,
        film: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`mish(norm(conv(x))) * scale + shift + residual`, where `film` (B, 2C) is scale then shift.

        Mish and `film` come with `norm`; without it the result is `conv(x) + residual`.
        """
        weight, bias = self.weight, self.bias
        gain, offset = (None, None) if norm is None else (norm.weight, norm.bias)
        self._check(x, norm, film, residual)
        tensors = (x, weight, bias, gain, offset, film, residual)
        is_traced, has_standard_norm = isinstance(x, Value), norm is None or is_standard(norm)
        if not (is_traced or (has_standard_norm and suits_kernel(tensors, x.shape[0] * x.shape[1] * weight.numel()))):
            return self._in_torch(x, norm, film, residual)
        groups, epsilon = (0, 0.0) if norm is None else (norm.num_groups, norm.eps)
        layer = describe_layer(
            self.geometry, x.shape[1], self.in_channels, self.out_channels, groups, self.causal, epsilon
        )
        return trace_block(layer, has_standard_norm, *tensors) if is_traced else run_block(layer, *tensors)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {self.geometry}"

    def _in_torch(self, x: Tensor, norm: nn.GroupNorm | None, film: Tensor | None, residual: Tensor | None) -> Tensor:
        size, stride, before, after, mode, transposed = self.geometry
        x_BCT = x.transpose(1, 2)
        if transposed:
            y_BCT = F.conv_transpose1d(x_BCT, self.weight, self.bias, stride)
            y = y_BCT[..., before : y_BCT.shape[-1] - after].transpose(1, 2)
        elif x.is_cpu and torch.is_autocast_enabled("cpu"):  # oneDNN's bfloat16 products beat its convolutions
            windows = pad(x, top=before, bottom=after, mode=mode).unfold(1, size, stride)
            y = F.linear(windows.flatten(2), self.weight.flatten(1), self.bias)
        elif _is_worth_fusing(x, self.weight):
            windows_B1TK = pad(x, top=before, bottom=after, mode=mode).unfold(1, size, stride).flatten(2)[:, None]
            y_BCT = (windows_B1TK * self.weight.flatten(1)[:, None]).sum(-1)
            y = y_BCT.transpose(1, 2) if self.bias is None else y_BCT.transpose(1, 2) + self.bias
        elif mode == "constant" and before == after:
            y = F.conv1d(x_BCT, self.weight, self.bias, stride, before).transpose(1, 2)
        else:
            padded_BCT = pad(x_BCT, left=before, right=after, mode=mode)
            y = F.conv1d(padded_BCT, self.weight, self.bias, stride).transpose(1, 2)
        if norm is not None and self.causal:
            y = F.mish(norm(y.flatten(0, 1)[..., None]).view(y.shape))
        elif norm is not None:
            y = F.mish(norm(y.transpose(1, 2)).transpose(1, 2))
        if film is not None:
            scale, shift = film[:, None].chunk(2, dim=-1)
            y = y * scale + shift
        return y if residual is None else y + residual

    def _check(self, x: Tensor, norm: nn.GroupNorm | None, film: Tensor | None, residual: Tensor | None) -> None:
        """The kernel trusts these shapes."""
        shape, channels = x.shape, self.out_channels
        if len(shape) != 3 or shape[2] != self.in_channels or shape[1] == 0:
            raise ValueError(f"FusedConv1d takes (B, T, {self.in_channels}) with T above 0, got {tuple(shape)}.")
        if self.weight.shape != self._weight_shape or (self.bias is not None and self.bias.shape != (channels,)):
            raise ValueError(f"weight must have shape {tuple(self._weight_shape)}, and bias ({channels},).")
        if norm is not None and norm.num_channels != channels:
            raise ValueError(f"norm has {norm.num_channels} channels; the convolution gives {channels}.")
        if film is not None and (norm is None or film.shape != (shape[0], 2 * channels)):
            raise ValueError(f"film needs a norm, and the shape ({shape[0]}, {2 * channels}); got {tuple(film.shape)}.")
        if residual is not None and residual.shape != (shape[0], self.geometry.output_length(shape[1]), channels):
            raise ValueError(f"residual has shape {tuple(residual.shape)}, which is not the output's.")


def _is_worth_fusing(x: Tensor, weight: Tensor) -> bool:
    """Written as a sum, a tiny convolution compiles to one GPU kernel with what precedes it. cuDNN's takes three."""
    is_compiled = x.is_cuda and torch.compiler.is_compiling()
    return is_compiled and not torch.is_grad_enabled() and x.shape[:2].numel() * weight.numel() <= MAX_FUSED_PRODUCTS
