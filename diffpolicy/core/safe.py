"""Padding with limits, for widths that come from configuration or data."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from diffpolicy.core._checks import as_integer
from diffpolicy.core.modes import MODES, PaddingMode, canonical_mode, mode_for_axis
from diffpolicy.core.padding import SIDES, Fill, pad_axes, side_widths


@dataclass(frozen=True)
class SafePadder:
    """Called like `pad`, but raises ValueError, before allocating anything, when a limit is passed.

    One side may add `max_pad` entries and `max_ratio` of its axis' length. "auto" passes if its picks are in `modes`.
    """

    max_ratio: float = 0.3
    max_pad: int = 100
    modes: Collection[PaddingMode] = MODES

    def __post_init__(self) -> None:
        if not isinstance(self.max_ratio, (int, float)) or not self.max_ratio >= 0:
            raise ValueError(f"max_ratio must be a number of at least 0, got {self.max_ratio!r}.")
        as_integer(self.max_pad, "max_pad")
        if isinstance(self.modes, str) or not self.modes:
            raise ValueError(f"modes must list one or more modes, as in ['reflect']; got {self.modes!r}.")
        for mode in self.modes:
            canonical_mode(mode)

    def __call__(
        self,
        x: Tensor,
        *,
        left: int = 0,
        right: int = 0,
        top: int = 0,
        bottom: int = 0,
        front: int = 0,
        back: int = 0,
        mode: PaddingMode = "constant",
        value: Fill = 0,
    ) -> Tensor:
        widths = side_widths(x, left, right, top, bottom, front, back)

        allowed = [canonical_mode(name) for name in self.modes]
        used = [mode_for_axis(canonical_mode(mode), axis, widths, x.ndim) for axis in widths or [-1]]
        if mode not in allowed and any(name not in allowed for name in used):
            raise ValueError(f"mode={mode!r} is outside modes={list(self.modes)}. Use one of those.")

        for axis, pair in widths.items():
            for side, width in zip(SIDES[axis], pair, strict=True):
                self._check_width(side, width, x.shape[axis])
        return pad_axes(x, widths, mode=mode, value=value)

    def _check_width(self, side: str, width: int, size: int) -> None:
        passed = []
        if width > self.max_pad:
            passed.append(f"max_pad={self.max_pad}")
        # Dividing keeps the limit itself legal: 29 / 100 is 0.29, but 0.29 * 100 is below 29.
        if width > 0 and (width / size if size else float("inf")) > self.max_ratio:
            passed.append(f"max_ratio={self.max_ratio} of the axis' {size} entries")
        if passed:
            raise ValueError(f"{side}={width} exceeds {' and '.join(passed)}. Pad less, or raise the limit.")
