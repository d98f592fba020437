"""Stand-ins, used only while tracing, for operations that torch would export wrongly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.overrides import TorchFunctionMode


class ExactOperations(TorchFunctionMode):
    """Run the model once on real tensors in this mode, which works out the constants, before tracing it in it."""

    def __init__(self) -> None:
        super().__init__()
        self._filters: dict[tuple[str, int, int], Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is interpolate and kwargs.get("antialias") and kwargs.get("size") and not kwargs.get("align_corners"):
            return self._resize(args[0], kwargs["size"], kwargs["mode"])
        if func in (torch.atan2, torch.arctan2, Tensor.atan2, Tensor.arctan2):
            return _atan2(*args, **kwargs)
        if func is Tensor.unflatten:  # strict export cannot follow the method from inside a mode
            return torch.unflatten(*args, **kwargs)
        return func(*args, **kwargs)

    def _resize(self, images: Tensor, size: int | Sequence[int], mode: str) -> Tensor:
        """Two matrix products with torch's own filter weights, since exporters and runtimes differ on antialiasing."""
        height, width = (size, size) if isinstance(size, int) else size
        rows, columns = self._filter(mode, images.shape[-2], height), self._filter(mode, images.shape[-1], width)
        return rows.T.to(images.dtype) @ (images @ columns.to(images.dtype))

    def _filter(self, mode: str, old: int, new: int) -> Tensor:
        """(old, new): each pixel's share in each resized one."""
        if (mode, old, new) not in self._filters:
            pixels = torch.eye(old)[None, None]
            self._filters[mode, old, new] = interpolate(pixels, (old, new), mode=mode, antialias=True)[0, 0]
        return self._filters[mode, old, new]


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's own gives -pi for an exact half turn, where torch gives pi."""
    angle = torch.where((x == 0) & (y == 0), 0.0, torch.atan(y / x))
    return torch.where(_has_minus(x), torch.where(_has_minus(y), angle - torch.pi, angle + torch.pi), angle)


def _has_minus(values: Tensor) -> Tensor:
    return (values < 0) | (values.reciprocal() < 0)  # the second is for -0.0
