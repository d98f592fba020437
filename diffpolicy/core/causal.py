"""Convolutions that never look ahead in time, over a whole sequence or one chunk at a time.

Tensors are (B, C, T) or (B, C, T, H, W). As in torch, the batch axis may be left out.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffpolicy.core._checks import as_integers
from diffpolicy.core.modes import PaddingMode
from diffpolicy.core.padding import pad_axes

# The other modes fill the start from later frames, which would leak the future.
_CAUSAL_MODES: dict[str, PaddingMode] = {"zeros": "constant", "replicate": "replicate"}


class _CausalConv(nn.Module):
    """What the causal layers share. It goes before torch's convolution in a subclass's bases."""

    _convolution: Callable[..., Tensor]
    in_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if padding_mode not in _CAUSAL_MODES:
            raise ValueError(f"padding_mode={padding_mode!r} would read later frames. Use 'zeros' or 'replicate'.")
        # torch is given no padding, since it would add it at both ends.
        super().__init__(
            in_channels, out_channels, kernel_size, stride, 0, dilation, groups, bias, padding_mode,
            device, dtype,
        )  # fmt: skip

        reaches = [step * (size - 1) for size, step in zip(self.kernel_size, self.dilation, strict=True)]
        if padding == "causal":
            totals = reaches
        elif padding == "valid":
            totals = [0] * len(reaches)
        elif isinstance(padding, str):
            raise ValueError(f"padding={padding!r} is not causal. Use padding='causal' to keep the length.")
        else:
            totals = [2 * width for width in as_integers(padding, len(reaches), "padding")]

        self._mode = _CAUSAL_MODES[padding_mode]
        self._time_axis = -len(reaches)
        self._span = reaches[0] + 1  # from the first frame that an output reads to the last
        self._time_padding = totals[0]
        self._space_padding = {
            axis: (totals[axis] // 2, totals[axis] - totals[axis] // 2)
            for axis in range(self._time_axis + 1, 0)
            if totals[axis]
        }

    def forward(self, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
        """Convolve `x`, with the frames that came just before it, `cache_x`, in place of padding.

        A short cache is padded, and only the end of a long one is read.
        """
        self._check(x, cache_x)
        missing = self._time_padding
        if cache_x is not None:
            used = min(self._length(cache_x), missing)
            x = self._join(cache_x.narrow(self._time_axis, self._length(cache_x) - used, used), x)
            missing -= used
        if self._length(x) + missing < self._span:
            raise ValueError(
                f"The kernel spans {self._span} frames, but there are only {self._length(x) + missing} with "
                "the padding. Pass more frames, use padding='causal', or call stream()."
            )
        return self._convolve(x, time_padding=missing)

    def stream(self, x: Tensor, cache: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Convolve the next chunk of a sequence, returning the outputs that it completes and the next cache.

        Start with `cache=None`. The outputs, joined along time, equal `forward` of the whole sequence for
        chunks of any size; a chunk may complete no outputs, or be empty. The cache stays None until a frame
        arrives. It also records the phase of the stride, so it is not a `cache_x` for `forward`.
        """
        self._check(x, cache)
        axis, stride = self._time_axis, self.stride[0]
        # A stride beyond the span skips frames. Counting them as an unread start of the next window means
        # that the cache always begins at a window, and needs no counter beside it.
        unread = max(stride - self._span, 0)
        if cache is not None:
            frames = self._join(cache, x)
        elif self._length(x) > 0:
            frames = pad_axes(x, {axis: (unread + self._time_padding, 0)}, mode=self._mode)
        else:
            return self._no_output(x), None

        length = self._length(frames)
        outputs = max((length - unread - self._span) // stride + 1, 0)
        y = self._convolve(frames.narrow(axis, unread, length - unread)) if outputs else self._no_output(x)
        consumed = outputs * stride
        rest = frames.narrow(axis, consumed, length - consumed)
        # A view would pin a long chunk in memory, but copying a long cache for each frame would be slow.
        return y, rest.clone() if 2 * consumed > length else rest

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, time_padding={self._time_padding}"

    def _convolve(self, x: Tensor, time_padding: int = 0) -> Tensor:
        widths = self._space_padding | ({self._time_axis: (time_padding, 0)} if time_padding else {})
        if widths:
            x = pad_axes(x, widths, mode=self._mode)
        return self._convolution(x, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)

    def _no_output(self, x: Tensor) -> Tensor:
        """An output without frames. Convolving an empty batch gives its size and, under autocast, dtype."""
        batch, space = x.shape[: self._time_axis - 1], x.shape[x.ndim + self._time_axis + 1 :]
        probe = self._convolve(x.new_empty(0, self.in_channels, self._span, *space))
        return probe.new_empty(*batch, probe.shape[1], 0, *probe.shape[3:])

    def _join(self, earlier: Tensor, x: Tensor) -> Tensor:
        return torch.cat([earlier.to(x), x], dim=self._time_axis)

    def _length(self, x: Tensor) -> int:
        return x.shape[self._time_axis]

    def _check(self, x: Tensor, cache: Tensor | None) -> None:
        axis = self._time_axis
        if x.ndim + axis not in (1, 2) or x.shape[axis - 1] != self.in_channels:
            expected = f"(B, {self.in_channels}, {'T' if axis == -1 else 'T, H, W'})"
            raise ValueError(f"{type(self).__name__} takes shape {expected}, got {tuple(x.shape)}.")
        if cache is not None and (
            cache.ndim != x.ndim or any(cache.shape[i] != x.shape[i] for i in range(-x.ndim, 0) if i != axis)
        ):
            raise ValueError(
                f"A cache of shape {tuple(cache.shape)} cannot precede frames of shape {tuple(x.shape)}: "
                "only their lengths in time may differ. Start a new sequence with a cache of None."
            )


class CausalConv1d(_CausalConv, nn.Conv1d):
    """`nn.Conv1d` over (B, C, T), padded only in front: by twice `padding`.

    `padding="causal"` pads by `dilation * (kernel_size - 1)`, so that output t ends at input `t * stride`.
    `padding_mode` is "zeros" or "replicate".
    """

    _convolution = staticmethod(F.conv1d)


class CausalConv3d(_CausalConv, nn.Conv3d):
    """`nn.Conv3d` over (B, C, T, H, W), with time padded as in `CausalConv1d` and space on both sides.

    `padding="causal"` also keeps height and width, at stride 1. The arguments, weights and `forward` match
    the layer of this name in Wan2.1's video autoencoder.
    """

    _convolution = staticmethod(F.conv3d)

    def _convolve(self, x: Tensor, time_padding: int = 0) -> Tensor:
        if time_padding or self._length(x) != self._span or self.groups != 1:
            return super()._convolve(x, time_padding)
        # One output frame, as when streaming: a 2-D convolution of just the frames that the kernel touches.
        stacked = pad_axes(x[..., :: self.dilation[0], :, :].flatten(-4, -3), self._space_padding, mode=self._mode)
        y = F.conv2d(stacked, self.weight.flatten(1, 2), self.bias, self.stride[1:], 0, self.dilation[1:])
        return y.unsqueeze(-3)
