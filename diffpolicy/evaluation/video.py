"""Videos of episodes, made afterwards by replaying their actions, so that any of them can be shown."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import av
import numpy as np

from diffpolicy.envs import Environment
from diffpolicy.evaluation.rollout import Episode


def replay(env: Environment, episode: Episode) -> Iterator[np.ndarray]:
    """Frames (H,W,3) uint8."""
    env.reset(episode.seed)
    for action in episode.actions:
        env.step(action)
        yield env.render()


def write_video(path: Path, frames: Iterator[np.ndarray], fps: int) -> None:
    first = next(frames)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=fps, options={"preset": "veryfast"})
        stream.codec_context.pix_fmt = "yuv420p"  # what browsers play; it needs even sides
        stream.codec_context.height, stream.codec_context.width = (side - side % 2 for side in first.shape[:2])
        for frame in chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
