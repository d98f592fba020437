"""Which numbers pass for a camera's pixels. Training and `inspect` go by the same rule."""

from collections.abc import Iterable, Iterator

import numpy as np

from diffpolicy.data.source import EpisodeSource, readable

PROBED_EPISODES = 8
PIXELS_ADVICE = "Store images as uint8, or as floats from 0 to 1 or 0 to 255; or leave the key out of data.obs_keys."


def pixel_scale(frames: Iterable[np.ndarray]) -> int:
    """255, or 1 for floats that stay about that low."""
    return 1 if all(frame.dtype.kind == "f" and frame.max() < 1.5 for frame in frames) else 255


def probed_pixel_scale(source: EpisodeSource, key: str) -> int:
    return pixel_scale(probed_frames(source, key)) if source.keys[key].dtype.kind == "f" else 255


def probed_frames(source: EpisodeSource, key: str) -> Iterator[np.ndarray]:
    """The middle frames of a few episodes."""
    lengths, episodes = source.episode_lengths, readable(source, [key])
    probed = episodes[:: max(1, len(episodes) // PROBED_EPISODES)]
    return (source.read(key, e, lengths[e] // 2, lengths[e] // 2 + 1) for e in probed)


def are_pixels(frames: np.ndarray, white: int) -> np.ndarray:
    """(N, ...) -> (N,): whether each frame lies from 0 to `white`, give or take rounding."""
    slack = white / 512
    within = (frames >= -slack) & (frames <= white + slack)
    return np.asarray(within.reshape(len(frames), -1).all(axis=1))
