"""Diffusion Policy's zarr replay buffer, and UMI's, which is one without actions."""

import math
import re
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

from diffpolicy.data.io.zarr_source import GROUP_MARKERS, ZarrSource
from diffpolicy.data.problems import Problem
from diffpolicy.data.selection import actions_by_name
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.views import AliasedSource
from diffpolicy.utils.files import starts_with

OTHER_ZIP_FILES = (".npz", ".pt", ".pth", ".ckpt")
UMI_ACTION_PARTS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
UMI_EPISODE_POSES = re.compile(r"robot\d+_demo_(start|end)_pose")


def recognises(path: Path) -> bool:
    if path.is_dir():
        return path.suffix == ".zarr" or any((path / marker).exists() for marker in GROUP_MARKERS)
    return path.suffix == ".zip" or (path.suffix not in OTHER_ZIP_FILES and starts_with(path, b"PK\x03\x04"))


def open_source(path: Path) -> EpisodeSource:
    source = ZarrSource(path)
    if path.name == "replay_buffer.zarr" and (path.parent / "videos").is_dir():
        message = f"The videos beside {path} are not read. To use them, give the folder {path.parent}."
        source.problems.append(Problem(message))
    robots = ([f"robot{robot}_{part}" for part in UMI_ACTION_PARTS] for robot in count())
    parts = [key for keys in takewhile(lambda keys: set(keys) <= set(source.keys), robots) for key in keys]
    return _as_umi(source, parts) if parts else source


def _as_umi(source: EpisodeSource, parts: Sequence[str]) -> EpisodeSource:
    """Where no action is stored, it is each gripper's position, rotation and width, as in UMI's own loader."""
    needs_action = not actions_by_name(source.keys) and all(source.keys[key].kind == "vector" for key in parts)
    umi = AliasedSource(source, {"action": "+".join(parts)} if needs_action else {})
    umi.format = "umi"
    umi.not_observed = {key: "the episode's start or end pose" for key in umi.keys if UMI_EPISODE_POSES.fullmatch(key)}
    if needs_action:
        umi.columns["action"] = [f"{key}[{n}]" for key in parts for n in range(math.prod(source.keys[key].shape))]
    return umi
