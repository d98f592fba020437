"""Sets the alerts' thresholds from a run's own episodes, each measured as if it had been held out.

The measures do not depend on the weights, so this is done once, before the first step.
"""

import math
from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from diffpolicy.data.profile import USUAL_WAYPOINT_RATE
from diffpolicy.data.windows import Windows
from diffpolicy.policy.columns import Columns
from diffpolicy.policy.spec import PolicySpec
from diffpolicy_client.frames import THUMBNAIL, thumbnail
from diffpolicy_client.measures import MOVING, CameraMeasures, Measures, VectorMeasures, mean_motions

MAX_EPISODES, MAX_SAMPLES, SAMPLE_SECONDS = 50, 3000, 0.1
SCENES, FOLDS = 192, 5
MIN_SCENE_EPISODES = 3  # fewer say too little about how much the next one may differ


class Rule(NamedTuple):
    """The threshold is `factor` times the most that the episodes reach, and at least `floor`."""

    factor: float
    floor: float = 0.0
    floor_seconds: float = 0.0
    is_robust: bool = True
    """Whether to pass over the worst twentieth of the episodes, which may have had that very fault."""


RULES = {
    "outside": Rule(2, 1, is_robust=False),
    "smallness": Rule(3, 20, is_robust=False),
    "small": Rule(2, floor_seconds=0.5, is_robust=False),
    "still": Rule(2, floor_seconds=0.8),
    "dithering": Rule(2, floor_seconds=0.8),
    "blank": Rule(1),
    "frozen": Rule(2, floor_seconds=0.5),
    "distance": Rule(1.3, 0.2),
    "colours": Rule(2, 0.05),
    "swapped": Rule(2, 0.05),
}
MOTION_FACTOR = 1.5


def calibrate(spec: PolicySpec, windows: Windows) -> dict[str, Any]:
    """The spec's `thresholds` and `scenes`."""
    episodes, fps = windows.episode_frames(), spec.fps or USUAL_WAYPOINT_RATE * spec.policy.waypoint_stride
    vectors = [{key: read_frames(spec, windows, key, frames) for key in spec.columns} for frames in episodes]
    chosen = _evenly(len(episodes), MAX_EPISODES)
    stride = max(round(SAMPLE_SECONDS * fps), math.ceil(sum(len(episodes[n]) for n in chosen) / MAX_SAMPLES))
    scene_frames = _evenly(len(windows.actions), SCENES)
    scenes = {key: _thumbnails(read_frames(spec, windows, key, scene_frames)) for key in spec.frame_sizes}

    peaks: dict[tuple[str, str], list[float]] = defaultdict(list)
    for fold in range(min(FOLDS, len(chosen))):
        held_out = chosen[fold::FOLDS]
        known = [each for n, each in enumerate(vectors) if n not in held_out] or vectors
        columns = {key: Columns.of([each[key] for each in known], None).model_dump() for key in spec.columns}
        is_known = ~np.isin(scene_frames, np.concatenate([episodes[n] for n in held_out]))
        cameras = CameraMeasures({key: thumbnails[is_known] for key, thumbnails in scenes.items()})
        for number in held_out:
            samples = {key: read_frames(spec, windows, key, episodes[number][::stride]) for key in (*columns, *scenes)}
            for measure, peak in _peaks(samples, VectorMeasures(columns), cameras, stride).items():
                peaks[measure].append(peak)

    thresholds: dict[str, dict[str, float]] = defaultdict(dict)
    for (name, key), values in peaks.items():
        threshold = _threshold(RULES[name], values, fps)
        if _applies(spec, name, key, threshold / fps, len(episodes)):
            thresholds[name][key] = threshold
    if motions := [mean_motions(each, spec.metadata["columns"]) for each in vectors if each]:
        thresholds["motion"][""] = MOTION_FACTOR * max(each.max(initial=0) for each in motions)
    return {
        "thresholds": thresholds,
        "scenes": {key: b64encode(each.tobytes()).decode() for key, each in scenes.items()},
    }


def _peaks(samples: Mapping[str, np.ndarray], vectors: VectorMeasures, cameras: CameraMeasures, steps: int) -> Measures:
    """The most that each measure reaches in one episode."""
    cameras.reset()
    peaks: Measures = {}
    for values in zip(*samples.values(), strict=True):
        observation = dict(zip(samples, values, strict=True))
        measures = vectors(observation, steps) | cameras(observation, steps, is_moving=vectors.motion > MOVING)
        peaks |= {name: max(value, peaks.get(name, value)) for name, value in measures.items()}
    return peaks


def _threshold(rule: Rule, peaks: Sequence[float], fps: float) -> float:
    passed_over = (len(peaks) + 10) // 20 if rule.is_robust else 0
    return max(rule.factor * sorted(peaks)[-1 - passed_over], rule.floor, rule.floor_seconds * fps)


def _applies(spec: PolicySpec, name: str, key: str, seconds: float, episodes: int) -> bool:
    if name in ("distance", "colours", "swapped"):
        return episodes >= MIN_SCENE_EPISODES
    if name == "small" and seconds > 2:  # it rests at zero, as a velocity does
        return False
    return name not in ("outside", "smallness", "small") or key not in _keys_of_any_origin(spec)


def _keys_of_any_origin(spec: PolicySpec) -> set[str]:
    poses = [each for each in spec.transforms.values() if each and each["name"] == "relative_pose"]
    return {each[part] for each in poses if each["observations"] for part in ("position", "rotation")}


def read_frames(spec: PolicySpec, windows: Windows, key: str, frames: np.ndarray) -> np.ndarray:
    """Vectors (N, columns), or camera frames (N,H,W,3) without any bars."""
    values = windows.observed[key].table.gather(torch.from_numpy(frames)[:, None])[:, 0]
    if key not in spec.frame_sizes:
        return values.reshape(len(frames), -1).numpy()
    height, width = spec.frame_sizes[key]
    top, left = (values.shape[-2] - height) // 2, (values.shape[-1] - width) // 2
    return values[..., top : top + height, left : left + width].movedim(1, -1).numpy()


def _thumbnails(frames: np.ndarray) -> np.ndarray:
    return np.rint([thumbnail(frame) for frame in frames]).astype(np.uint8).reshape(-1, *THUMBNAIL, 3)


def _evenly(count: int, most: int) -> np.ndarray:
    return np.arange(min(count, most)) * count // min(count, most)
