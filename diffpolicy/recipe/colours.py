"""The colours of what moves in a camera's view. Axes: N pixels, K colours."""

import torch
from torch import Tensor

from diffpolicy.modalities.image import Image, sample_frames
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.recipe.objects import changed_pixels, object_colours
from diffpolicy.recipe.sizes import SHALLOW_ENCODERS

COLOURS = 16  # half of the keypoints
ITERATIONS = 5
HEAT = 0.1


def colour_centroids(context: Context) -> Choice:
    dataset = context.dataset
    cameras = [key for key in dataset.obs_keys if dataset.source.keys[key].modality is Image]
    if any(dataset.source.keys[key].image_shape[2:] not in ((1,), (3,), (4,)) for key in cameras):
        return None, ""  # data.kinds has called something an image that is none, which the policy goes on to refuse
    has_keypoints = context["encoder.name"] in SHALLOW_ENCODERS and (context["encoder.keypoints"] or COLOURS) >= COLOURS
    is_shared = context["image.shared_encoder"] and len(cameras) > 1
    if not has_keypoints or is_shared:
        return None, ""
    moving = {key: changed_pixels(sample_frames(dataset.source, key, dataset.training)) for key in cameras}
    palettes = {key: palette(pixels) for key, pixels in moving.items() if len(pixels)}
    if not palettes:
        return None, ""
    keypoints = context["encoder.keypoints"] or COLOURS
    if len(dataset.tasks) > 1 and (most := min(keypoints // 2, keypoints - COLOURS)):
        for key, colours in palettes.items():
            height, width = context["image.resize"] or dataset.source.keys[key].image_shape[:2]
            colours += object_colours(dataset.source, key, dataset.tasks, (height, width), most)
    weight = max(max(map(len, palettes.values())) / COLOURS, 1.0)  # the loss is a mean, and few objects are in view
    objective = {"name": "colour_centroids", "palettes": palettes, "weight": weight}
    if len(dataset.tasks) > 1 and context["encoder.name"] == "causal_video":
        objective["heat"] = HEAT
    return objective, "they show the encoder what to look at"


def palette(pixels: Tensor) -> list[list[int]]:
    """k-means, from the colours that lie furthest apart, so that a small object gets its own."""
    centres = pixels.mean(0, keepdim=True)
    for _ in range(COLOURS):
        centres = torch.cat([centres, pixels[torch.cdist(pixels, centres).amin(1).argmax()][None]])
    centres = centres[1:]
    for _ in range(ITERATIONS):
        nearest = torch.cdist(pixels, centres).argmin(1)
        centres = torch.stack([pixels[nearest == number].mean(0) for number in nearest.unique()])
    return centres.round().long().tolist()
