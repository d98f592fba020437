"""Which camera encoder."""

from typing import Any

from diffpolicy.recipe.context import Choice, Context
from diffpolicy.registry import AUTO, ENCODERS

SMALL, PRETRAINED = "causal_video", "resnet18"
DEFAULTS: dict[str, dict[str, Any]] = {SMALL: {}, PRETRAINED: {"pretrained": "timm/resnet18.a1_in1k"}}
MIN_PRETRAINED_SIDE = 96  # a ResNet's last map, where the keypoints are found, is a 32nd of the frame


def name(context: Context) -> Choice:
    """Also fills in that encoder's settings. One that the user gave, and only the other encoder has, decides."""
    given, size = context.settings["encoder"], context["image.crop"] or context["image.resize"]
    sides = [min(info.image_shape[:2] if size in (None, AUTO) else size) for info in context.observed("frames")]
    chosen = PRETRAINED if context.on_cuda and min(sides, default=0) >= MIN_PRETRAINED_SIDE else SMALL
    fitting = [each for each in DEFAULTS if given.keys() - {"name"} <= ENCODERS.schema(each).model_fields.keys()]
    if fitting and chosen not in fitting:
        chosen = fitting[0]
    given |= DEFAULTS[chosen] | given
    return chosen, f"pretrained, and downloaded once; encoder={SMALL} needs no network" * bool(given.get("pretrained"))
