"""Fits a dataset to a policy: the spec that its keys give, and the windows that the policy reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from diffpolicy.data.source import EpisodeSource, joined_width
from diffpolicy.data.windows import Sighted, Windows, read_sentences
from diffpolicy.modalities.cloud import CloudReader
from diffpolicy.modalities.depth import DepthReader, depth_range
from diffpolicy.modalities.image import CameraReader
from diffpolicy.modalities.text import describe_text, embed
from diffpolicy.policy.spec import PolicyDesign, PolicySpec, TextSpec
from diffpolicy.registry import validate
from diffpolicy.utils.errors import UserError, require, suggest


def spec_for(
    design: PolicyDesign,
    source: EpisodeSource,
    obs_keys: Sequence[str],
    action_keys: Sequence[str],
    episodes: Sequence[int],
) -> PolicySpec:
    """`episodes` are the training ones, which give the ranges of depth and the sentences to remember."""
    for key in design.label_keys:
        require(
            key in source.keys and source.keys[key].kind == "vector",
            f"This recipe learns from the label '{key}', which is not a vector of {source.path}. "
            f"{suggest(key, source.keys)} To do without labels, use recipe=default and leave auxiliary.keys empty.",
        )

    def of_kind(*kinds: str) -> dict[str, Any]:
        return {key: source.keys[key] for key in obs_keys if source.keys[key].kind in kinds}

    shapes = {
        "vectors": {key: info.shape for key, info in of_kind("vector").items()},
        "cameras": {key: info.image_shape for key, info in of_kind("image", "depth").items()},
        "depth_ranges": {key: depth_range(source, key, episodes) for key in of_kind("depth")},
        "clouds": {key: info.shape for key, info in of_kind("point_cloud").items()},
        "texts": {key: _text_spec(design, source, key, obs_keys, episodes) for key in of_kind("text")},
        "labels": {key: source.keys[key].shape for key in design.label_keys},
        "action_dim": joined_width(source, action_keys),
    }
    return validate(PolicySpec, design.model_dump(include=set(PolicyDesign.model_fields)) | shapes)


def windows_for(
    spec: PolicySpec,
    source: EpisodeSource,
    episodes: Sequence[int],
    action_keys: Sequence[str],
    purpose: Literal["scaling", "loss", "prediction"],
    cache_dir: Path | None,
    pad_after: int | None = None,
    episode_weights: Sequence[float] | None = None,
) -> Windows:
    """Scaling needs no frames and no text; prediction needs every camera, and no labels."""
    cameras = {"scaling": [], "loss": spec.encoded_cameras, "prediction": list(spec.cameras)}[purpose]
    sighted = None
    if purpose == "loss" and spec.locator:
        sighted = Sighted(_camera_reader(spec, source, spec.locator.camera), spec.locator.key, spec.locator.every)
    return Windows(
        source,
        episodes,
        vector_keys=[*spec.vectors, *(() if purpose == "prediction" else spec.labels)],
        action_keys=action_keys,
        horizon=spec.policy.horizon,
        n_obs_steps=spec.policy.n_obs_steps,
        pad_after=pad_after,
        cameras=[_camera_reader(spec, source, key) for key in cameras],
        camera_steps=spec.camera_steps,
        cache_dir=cache_dir,
        clouds=[CloudReader(source, key, spec.thinned_shape(key)) for key in spec.clouds],
        texts=None if purpose == "scaling" else _texts(spec, source, episodes),
        sighted=sighted,
        episode_weights=episode_weights,
    )


def check_readable(spec: PolicySpec, source: EpisodeSource, action_keys: Sequence[str]) -> None:
    """Refuse a dataset that does not have what a trained policy takes and gives."""
    for key, shape in spec.obs_shapes.items():
        require(
            key in source.keys, f"The policy observes '{key}', which {source.path} lacks. Map it with data.aliases."
        )
        stored = source.keys[key].image_shape if key in spec.cameras else source.keys[key].shape
        require(stored == shape, f"'{key}' is {stored} in {source.path}, but the policy was trained on {shape}.")
    width = joined_width(source, action_keys)
    require(
        width == spec.action_dim,
        f"{', '.join(action_keys)} has {width} columns, and the policy gives {spec.action_dim}. Set data.action_keys.",
    )


def _text_spec(
    design: PolicyDesign, source: EpisodeSource, key: str, obs_keys: Sequence[str], episodes: Sequence[int]
) -> TextSpec:
    sentences = read_sentences(source, key, episodes)
    try:
        return describe_text(design.text.model, sentences)
    except UserError as error:
        others = ",".join(repr(other) for other in obs_keys if other != key)
        raise UserError(f"{error}\nOr train without the text '{key}', with \"data.obs_keys=[{others}]\"") from error


def _camera_reader(spec: PolicySpec, source: EpisodeSource, key: str) -> CameraReader | DepthReader:
    if key in spec.depth_ranges:
        return DepthReader(source, key, spec.image.resize, spec.image.letterbox, spec.depth_ranges[key])
    return CameraReader(source, key, spec.image.resize, spec.image.letterbox)


def _texts(spec: PolicySpec, source: EpisodeSource, episodes: Sequence[int]) -> Mapping[str, tuple[list[str], Tensor]]:
    found = {key: read_sentences(source, key, episodes) for key in spec.texts}
    return {key: (sentences, embed(spec, key, sentences)) for key, sentences in found.items()}
