"""Which camera encoder. It is the same on every device, since no other has been shown to do better."""

from typing import Any

from diffpolicy.recipe.context import Choice, Context
from diffpolicy.registry import ENCODERS

SMALL, PRETRAINED = "causal_video", "resnet18"
DEFAULTS: dict[str, dict[str, Any]] = {SMALL: {}, PRETRAINED: {"pretrained": "timm/resnet18.a1_in1k"}}
FOR_TASKS = {"channels": [16, 32, 32, 64], "keypoints": 64}  # several tasks have more objects to tell apart


def name(context: Context) -> Choice:
    """Also fills in that encoder's settings. One that the user gave, and only the pretrained one has, decides."""
    given = context.settings["encoder"]
    fitting = (each for each in DEFAULTS if given.keys() - {"name"} <= ENCODERS.schema(each).model_fields.keys())
    chosen = next(fitting, SMALL)
    given |= DEFAULTS[chosen] | (FOR_TASKS if chosen == SMALL and len(context.dataset.tasks) > 1 else {}) | given
    return chosen, "it has the settings that were given" * (chosen != SMALL)
