"""A Gymnasium observation under the dataset's keys."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from diffpolicy.data.keys import KeyInfo
from diffpolicy.utils.errors import require, suggest
from diffpolicy.utils.text import split_columns

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class ObservationMap:
    """Offers each part of an observation by its path, such as `pixels/top`; a bare array is `state` or `image`.

    `names` adds keys. Each is a part, its columns (`state[:3]`), a list of vectors to join, or one of the `lazy`
    observations, which are computed only when they are read.
    """

    def __init__(
        self, space: spaces.Space, names: Mapping[str, str | list[str]], lazy: Mapping[str, Callable[[], np.ndarray]]
    ) -> None:
        parts = {path or ("image" if _is_image(space) else "state"): part for path, part in leaves(space)}
        self._space, self._paths, self._lazy = space, list(parts), lazy
        self._spaces = {path: part for path, part in parts.items() if isinstance(part, ARRAY_SPACES)}
        self._sources = {path: [(path, slice(None))] for path in self._spaces}
        self._joined = {key for key, source in names.items() if isinstance(source, list)}
        for key, source in names.items():
            require(source, f"env.observations.{key} is empty. {suggest('', self._spaces)}")
            self._sources[key] = [self._parse(key, text) for text in ([source] if isinstance(source, str) else source)]
        self.keys = list(self._sources)
        self.has_images = any(map(_is_image, self._spaces.values()))

    def read(self, observation: Any, keys: Iterable[str]) -> dict[str, np.ndarray]:
        parts = dict(zip(self._paths, _values(self._space, observation), strict=True))

        def take(path: str, columns: slice) -> np.ndarray:
            values = _converted(parts[path], self._spaces[path]) if path in self._spaces else self._lazy[path]()
            return (values[..., columns] if values.ndim else values).copy()

        taken = {key: [take(*source) for source in self._sources[key]] for key in keys}
        return {
            key: np.concatenate(arrays, axis=None, dtype=np.float32) if key in self._joined else arrays[0]
            for key, arrays in taken.items()
        }

    def _parse(self, key: str, text: str) -> tuple[str, slice]:
        path, columns = (text, slice(None)) if text in self._spaces else split_columns(text)
        require(
            path in self._spaces or path in self._lazy,
            f"env.observations.{key}: the simulator has no '{path}'. {suggest(path, [*self._spaces, *self._lazy])}",
        )
        return path, columns


def leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """What nested dictionaries, or nested spaces, hold, by path."""
    if isinstance(tree, Mapping | spaces.Dict | spaces.Tuple):
        for name, branch in enumerate(tree) if isinstance(tree, spaces.Tuple) else tree.items():
            yield from leaves(branch, f"{prefix}{name}/")
    else:
        yield prefix.removesuffix("/"), tree


def _values(space: spaces.Space, observation: Any) -> Iterator[Any]:
    """In the order of `leaves(space)`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, branch in enumerate(space) if isinstance(space, spaces.Tuple) else space.items():
            yield from _values(branch, observation[name])
    else:
        yield observation


def _is_image(space: Any) -> bool:
    """By the rule that datasets are read with."""
    return isinstance(space, spaces.Box) and len(space.shape) == 3 and KeyInfo(space.shape, space.dtype).kind == "image"


def _converted(values: Any, space: Any) -> np.ndarray:
    if not _is_image(space):
        return np.asarray(values, np.float32)
    image = np.moveaxis(values, 0, -1) if KeyInfo(space.shape, space.dtype).channels_first else np.asarray(values)
    if image.dtype != np.uint8:
        scale = 255 if space.high.max() <= 1 else 1
        image = (image * scale).round().clip(0, 255).astype(np.uint8)
    return image
