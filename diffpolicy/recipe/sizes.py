"""Sizes of frames and batches, and the length of training."""

import math

from diffpolicy.recipe.context import Choice, Context

CPU_PIXELS, GPU_PIXELS = 96 * 128, 240 * 320
SHALLOW_ENCODERS = ("causal_video", "small_cnn")  # each keypoint sees about 26 pixels across, however large the frame
SHIFT_SHARE, EPISODES_FOR_SHIFT = 0.04, 50  # of a frame's shorter side
VALIDATIONS = 4
FROZEN_STEPS, MAX_FROZEN_STEPS = 50, 100_000  # the former, for each episode
MIN_FROZEN_EPISODES = 100  # fewer are learnt within the encoders' steps, and would give hardly more than a warm-up
MAX_FROZEN_FRAMES = 1_000_000  # encoding more would take longer than training, and gigabytes of memory
STEPS, ENCODER_STEPS = 4000, (3000, 14_000)
ENCODER_STEPS_A_TASK, MAX_TASKS = 1000, 100  # many tasks may have more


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


def frozen_share(context: Context) -> Choice:
    episodes = len(context.dataset.training)
    has_size = episodes >= MIN_FROZEN_EPISODES and _frames(context) <= MAX_FROZEN_FRAMES
    has_cloud = context.observed("others")  # whose encoder would go on running, on a much larger batch
    if len(context.dataset.tasks) == 1 or not has_size or has_cloud or not can_freeze(context):
        return 0.0, ""
    frozen = min(FROZEN_STEPS * episodes, MAX_FROZEN_STEPS)
    share = round(frozen / (frozen + _encoder_steps(context)), 2)
    return share, "several tasks take longer to learn than their keypoints do"


def can_freeze(context: Context) -> bool:
    """Whether there are cameras, whose frames reach the policy through their encoders alone and as recorded."""
    settings = context.settings
    return bool(context.observed("frames")) and not (
        settings["locator"]
        or context.has_own_transforms
        or any(each for label, each in settings["objectives"].items() if label != "colours")
    )


def steps(context: Context) -> Choice:
    """Success goes on rising long after the loss is flat."""
    frames, count = _frames(context), _encoder_steps(context) if context.observed("frames", "others") else STEPS
    reason = f"{count * context['train.batch_size'] / frames:.0f} epochs of {frames:,} frames"
    if share := context["train.frozen_share"]:
        count, reason = int(round(count / (1 - share), -2)), f"{reason}, and then the frozen steps"
    return count, "" if context["train.minutes"] else reason  # a budget replaces it, once a step can be timed


def between_validations(steps: int) -> int:
    return math.ceil(steps / VALIDATIONS)


def _frames(context: Context) -> int:
    return sum(context.dataset.source.episode_lengths[episode] for episode in context.dataset.training)


def _encoder_steps(context: Context) -> int:
    """Two for each waypoint in the data."""
    least, most = ENCODER_STEPS
    most = max(most, ENCODER_STEPS_A_TASK * min(len(context.dataset.tasks), MAX_TASKS))
    return round(min(max(2 * _frames(context) // context["policy.waypoint_stride"], least), most), -2)


def _largest_frame(context: Context) -> tuple[int, ...]:
    return max((info.image_shape[:2] for info in context.observed("frames")), key=math.prod, default=(0, 0))
