"""Which denoiser, how wide, what it predicts and how fast it learns."""

import math
from typing import Any

from diffpolicy.data.source import joined_width
from diffpolicy.recipe.context import Choice, Context
from diffpolicy.registry import AUTO, DENOISERS
from diffpolicy.utils.errors import require

CHANNELS_PER_ACTION = 1.5  # the UNet's first level must carry every column's noise, and something besides
NARROW, MLP_WIDTH = 32, 128
LR, MUON_LR, MLP_MUON_LR = 0.004, 0.03, 0.01
DEFAULTS: dict[str, dict[str, Any]] = {
    "unet": {"down_dims": AUTO, "kernel_size": 3, "diffusion_step_embed_dim": 32},
    "mlp": {"horizon": AUTO, "width": AUTO},
}


def name(context: Context) -> Choice:
    """Also fills in that denoiser's settings. One that the user gave, and only one denoiser has, decides."""
    given = context.settings["denoiser"]
    if context.has_increments:
        chosen, reason = "mlp", "it learns the small corrections of increments soonest"
    elif _width(context) > NARROW:
        chosen, reason = "mlp", "with this many action columns, the UNet is slow to learn"
    else:
        chosen, reason = "unet", "it is the most precise for a few position targets"
    fitting = [each for each in DEFAULTS if given.keys() - {"name"} <= DENOISERS.schema(each).model_fields.keys()]
    if fitting and chosen not in fitting:
        chosen, reason = fitting[0], "it has the settings that were given"
    given |= DEFAULTS[chosen] | given
    return chosen, reason


def down_dims(context: Context) -> Choice:
    first = _width(context)
    return [first, 2 * first], "the actions have many columns" * (first > NARROW)


def width(context: Context) -> Choice:
    require(context["denoiser.name"] == "mlp", "Only the MLP's denoiser.width can be auto. Give a number.")
    return MLP_WIDTH, ""


def prediction_type(context: Context) -> Choice:
    """The other types ask a network to carry the noise from its input to its output, which a narrow MLP cannot."""
    return "sample" if context["denoiser.name"] == "mlp" else "v_prediction", ""


def lr(context: Context) -> Choice:
    return LR, ""


def muon_lr(context: Context) -> Choice:
    return MLP_MUON_LR if context["denoiser.name"] == "mlp" else MUON_LR, ""


def _width(context: Context) -> int:
    action_dim = joined_width(context.dataset.source, context.dataset.action_keys)
    return max(NARROW, 16 * math.ceil(CHANNELS_PER_ACTION * action_dim / 16))
