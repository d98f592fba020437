"""Pictures and videos of episodes. Simulated ones are replayed afterwards, so that any of them can be shown."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from diffpolicy.data.source import EpisodeSource
from diffpolicy.envs import Environment
from diffpolicy.evaluation.rollout import Episode
from diffpolicy.modalities.image import channels_last

MAX_SIDE, FRAMES_AT_ONCE = 640, 16


def replay(env: Environment, episode: Episode) -> Iterator[np.ndarray]:
    """Frames (H,W,3) uint8."""
    env.reset(episode.seed)
    for action in episode.actions:
        env.step(action)
        yield env.render()


def pictures(
    source: EpisodeSource, key: str, episode: int, start: int = 0, stop: int | None = None
) -> Iterator[Image.Image]:
    """A recorded camera's frames in RGB, whatever they are stored as."""
    info, stop = source.keys[key], stop or source.episode_lengths[episode]
    for first in range(start, stop, FRAMES_AT_ONCE):
        for frame in source.read(key, episode, first, min(first + FRAMES_AT_ONCE, stop)):
            if info.dtype == np.uint8:
                pixels = channels_last(frame[None], info)[0]
            else:
                frame = np.nan_to_num(frame, posinf=0, neginf=0)
                pixels = 255 * info.modality.preview(frame, info, float(frame.min()), float(frame.max())).clip(0, 1)
            image = Image.fromarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)).astype(np.uint8))
            image.thumbnail((MAX_SIDE, MAX_SIDE))
            yield image


def side_by_side(images: Sequence[Image.Image], height: int | None = None) -> np.ndarray:
    """(H,W,3) uint8, as high as the first by default."""
    height = height or images[0].height
    return np.hstack([np.asarray(each.resize((round(each.width * height / each.height), height))) for each in images])


def write_video(path: Path, frames: Iterator[np.ndarray], fps: int) -> None:
    import av  # here, so that training needs no codecs

    first = next(frames)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"preset": "veryfast"})
        stream.codec_context.pix_fmt = "yuv420p"  # what browsers play; it needs even sides
        stream.codec_context.height, stream.codec_context.width = (side - side % 2 for side in first.shape[:2])
        for frame in chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
