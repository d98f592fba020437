"""Fits a dataset to a policy: the spec that its keys give, and the windows that the policy reads."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from diffpolicy.config.design import PolicyDesign
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.source import joined_width
from diffpolicy.data.windows import Batch, Observed, Windows
from diffpolicy.modalities.vector import Vector
from diffpolicy.policy.columns import describe_columns
from diffpolicy.policy.policy import Policy
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import validate
from diffpolicy.utils.errors import require, suggest

COMPARED_SIZE, FRAMES_AT_ONCE = (24, 32), 256


def spec_for(design: PolicyDesign, dataset: Dataset, earlier: PolicySpec | None = None) -> PolicySpec:
    """A policy that continues from an `earlier` one keeps whatever its weights depend on."""
    source, label_keys = dataset.source, design.label_keys
    for key in label_keys:
        require(
            key in source.keys and source.keys[key].kind == "vector",
            f"This recipe learns from the label '{key}', which is not a vector of {source.path}. "
            f"{suggest(key, source.keys)} To do without labels, leave out the recipe, and leave auxiliary.keys empty.",
        )
    observations = {}
    for key in dataset.obs_keys:
        info, before = source.keys[key], earlier.observations.get(key, {}) if earlier else {}
        own = {"name": info.kind} | info.modality.describe(source, key, dataset.training, design)
        observations[key] = info.modality.continued(own, before, source, key, dataset.training)
    found = {
        "observations": observations,
        "labels": {key: source.keys[key].shape for key in label_keys},
        "fps": source.fps,
        "action_dim": joined_width(source, dataset.action_keys),
        **describe_columns(design, dataset),
    }
    return validate(PolicySpec, design.model_dump(include=set(PolicyDesign.model_fields)) | found)


def windows_for(
    policy: Policy,
    dataset: Dataset,
    episodes: Sequence[int],
    cache_dir: Path | None,
    pad_after: int | None = None,
    episode_weights: Sequence[float] | None = None,
    with_labels: bool = True,
) -> Windows:
    """Vectors are read now, and cameras once `load` is called."""
    spec, source = policy.spec, dataset.source
    labels = {key: Vector(key, spec, shape) for key, shape in spec.labels.items() if with_labels}
    kinds = {key: spec.modalities[key] for key in spec.vectors} | labels | spec.modalities
    # Saved digests depend on this order.
    ordered = sorted(kinds.values(), key=lambda kind: (kind.group != "vectors", kind.key in policy.consumed))
    observed = {kind.key: Observed(kind.table(source, episodes, cache_dir), kind.group, kind.steps) for kind in ordered}
    parts = [Vector(key, spec, source.keys[key].shape).table(source, episodes).values for key in dataset.action_keys]
    actions = torch.cat([values.reshape(len(values), -1) for values in parts], dim=1)
    sizes = policy.horizon, spec.policy.history_steps, spec.policy.waypoint_stride
    return Windows(source, episodes, actions, observed, *sizes, pad_after, episode_weights)


def without_waits(windows: Windows, dataset: Dataset) -> Windows:
    """As `data.trim_idle` asks. A cue may be in any observation, so with one that cannot be compared, all is kept."""
    tables = [each.table for each in windows.observed.values() if each.group == "frames"]
    episodes, can_compare = windows.episode_frames(), all(each.group != "others" for each in windows.observed.values())

    def pixels(episode: int, frames: np.ndarray) -> np.ndarray:
        parts = []
        for block in torch.from_numpy(episodes[episode][frames]).split(FRAMES_AT_ONCE):
            small = [adaptive_avg_pool2d(table.gather(block[:, None])[:, 0].float(), COMPARED_SIZE) for table in tables]
            parts.append(torch.stack(small, dim=1))
        return torch.cat(parts).numpy()

    waits = dataset.waits(windows.episodes, pixels if tables else None)
    kept = [each.is_kept if can_compare else _up_to_last(each.is_kept) for each in waits]
    cues = [frames[cue] for frames, each in zip(episodes, waits, strict=True) for cue in each.cues]
    ends_at_rest = torch.tensor([each.ends_at_rest for each in waits])
    return windows.within(torch.from_numpy(np.concatenate(kept)), torch.tensor(cues, dtype=torch.long), ends_at_rest)


def _up_to_last(is_kept: np.ndarray) -> np.ndarray:
    return np.logical_or.accumulate(is_kept[::-1])[::-1]


def loss_batch(policy: Policy, windows: Windows, indices: Tensor, rows: slice = slice(None)) -> Batch:
    """All that the policy's loss on `rows` of these windows needs."""
    extras = {k: v for objective in policy.objectives.values() for k, v in objective.read(windows, indices).items()}
    return replace(windows.batch(indices, policy.consumed, rows), extras=extras)


def check_readable(spec: PolicySpec, dataset: Dataset) -> None:
    """Refuse a dataset that does not have what a trained policy takes and gives."""
    source, width = dataset.source, joined_width(dataset.source, dataset.action_keys)
    for key, kind in spec.modalities.items():
        require(
            key in source.keys, f"The policy observes '{key}', which {source.path} lacks. Map it with data.aliases."
        )
        stored = kind.shape_of(source.keys[key])
        fits = stored == kind.shape or stored[:2] == spec.frame_sizes.get(key)  # the server records shrunk frames
        require(fits, f"'{key}' is {stored} in {source.path}, but it was trained on {kind.shape}.")
    require(
        width == spec.action_dim,
        f"{', '.join(dataset.action_keys)} has {width} columns, and the policy gives {spec.action_dim}. "
        "Set data.action_keys.",
    )
