"""Sizes of frames and batches, and the length of training."""

import math

from diffpolicy.recipe.context import Choice, Context

CPU_PIXELS, GPU_PIXELS = 96 * 128, 240 * 320
SHALLOW_ENCODERS = ("causal_video", "small_cnn")  # each keypoint sees about 26 pixels across, however large the frame
SHIFT_SHARE, EPISODES_FOR_SHIFT = 0.04, 50  # of a frame's shorter side
VALIDATIONS = 4
STEPS, ENCODER_STEPS = 4000, (3000, 14_000)


def resize(context: Context) -> Choice:
    """The largest frame's shape within what the device can afford and the encoder can take in, in multiples of 8."""
    height, width = _largest_frame(context)
    is_large = context.on_cuda and context["encoder.name"] not in SHALLOW_ENCODERS
    pixels = GPU_PIXELS if is_large else CPU_PIXELS
    if height * width <= pixels or context["image.crop"]:  # a crop was chosen for the frames as they are
        return None, ""
    scale = math.sqrt(pixels / (height * width))
    size = [8 * max(1, round(side * scale / 8)) for side in (height, width)]
    if context.on_cuda:
        return size, "what a GPU can afford" if is_large else "this encoder would see too little of a larger frame"
    return size, "what a CPU can afford"


def shift(context: Context) -> Choice:
    """Few episodes cannot teach an encoder to tell a shifted frame from a moved object."""
    share = SHIFT_SHARE * min(len(context.dataset.training) / EPISODES_FOR_SHIFT, 1)
    pixels = math.ceil(share * min(context["image.resize"] or _largest_frame(context)))
    return pixels, "augmentation, so that the encoder cannot memorise frames" * bool(pixels)


def batch_size(context: Context) -> Choice:
    if context.observed("frames", "others"):
        return 32, "encoding is costly"
    return 256, ""


def noise_draws(context: Context) -> Choice:
    return (4, "several noise levels share the cost of encoding") if context.observed("frames", "others") else (1, "")


def steps(context: Context) -> Choice:
    """Success goes on rising long after the loss is flat. An encoder gets two steps for each waypoint in the data."""
    frames = sum(context.dataset.source.episode_lengths[episode] for episode in context.dataset.training)
    count = STEPS
    if context.observed("frames", "others"):
        least, most = ENCODER_STEPS
        count = round(min(max(2 * frames // context["policy.waypoint_stride"], least), most), -2)
    reason = f"{count * context['train.batch_size'] / frames:.0f} epochs of {frames:,} frames"
    return count, "" if context["train.minutes"] else reason  # a budget replaces it, once a step can be timed


def between_validations(steps: int) -> int:
    return math.ceil(steps / VALIDATIONS)


def _largest_frame(context: Context) -> tuple[int, ...]:
    return max((info.image_shape[:2] for info in context.observed("frames")), key=math.prod, default=(0, 0))
