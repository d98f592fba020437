"""Diffusion Policy's zarr replay buffer, and UMI's, which is one without actions."""

import re
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from diffpolicy.data.io.zarr_source import GROUP_MARKERS, ZarrSource
from diffpolicy.data.keys import KeyInfo
from diffpolicy.data.selection import actions_by_name
from diffpolicy.data.source import EpisodeSource, View

UMI_ACTION_PARTS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
UMI_EPISODE_POSES = re.compile(r"robot\d+_demo_(start|end)_pose")


def recognises(path: Path) -> bool:
    if path.is_dir():
        return path.suffix == ".zarr" or any((path / marker).exists() for marker in GROUP_MARKERS)
    if path.suffix == ".zip" or not path.is_file():
        return path.suffix == ".zip"
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04" and path.suffix not in (".npz", ".pt", ".pth", ".ckpt")


def open_source(path: Path) -> EpisodeSource:
    source = ZarrSource(path)
    if path.name == "replay_buffer.zarr" and (path.parent / "videos").is_dir():
        source.problems.append(f"The videos beside {path} are not read. To use them, give the folder {path.parent}.")
    robots = ([f"robot{robot}_{part}" for part in UMI_ACTION_PARTS] for robot in count())
    parts = [key for keys in takewhile(lambda keys: set(keys) <= set(source.keys), robots) for key in keys]
    return UmiSource(source, parts) if parts else source


class UmiSource(View):
    """Where no action is stored, it is each gripper's position, rotation and width, as in UMI's own loader."""

    def __init__(self, source: EpisodeSource, parts: Sequence[str]) -> None:
        super().__init__(source)
        self.format = "umi"
        self.not_observed = {
            key: "where the whole episode starts or ends" for key in source.keys if UMI_EPISODE_POSES.fullmatch(key)
        }
        is_needed = not actions_by_name(source.keys) and all(source.keys[key].kind == "vector" for key in parts)
        self._parts = parts if is_needed else ()
        if self._parts:
            names = [f"{key}[{column}]" for key in parts for column in range(int(np.prod(source.keys[key].shape)))]
            dtype = np.result_type(*(source.keys[key].dtype for key in parts))
            self.keys = {**source.keys, "action": KeyInfo((len(names),), dtype)}
            self.columns = {"action": names}

    def read(self, key: str, episode: int, start: int, stop: int) -> np.ndarray:
        if key != "action" or not self._parts:
            return self.source.read(key, episode, start, stop)
        return np.hstack([self.source.read(p, episode, start, stop).reshape(stop - start, -1) for p in self._parts])
