"""Which keys of a dataset are actions and observations, and which episodes have them."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from diffpolicy.data.keys import OTHER
from diffpolicy.data.problems import Cause, Fault, group_by_cause
from diffpolicy.data.source import INTACT, EpisodeSource, joined_width, named, readable
from diffpolicy.registry import MODALITIES
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require, suggest
from diffpolicy.utils.text import listed

MAX_COMPARED = 50
"""Episodes, evenly spread, in which a key must equal the action to be a copy of it."""
ACTION_NAMES = ("action", "actions")
ACTION_PART = re.compile(r"actions?[._/].+")
ACTION_METADATA = re.compile(r".*[._/](valid|mask|is_pad|id|(time|stamp|timestamp)s?(_[mnu]?s)?)", re.IGNORECASE)
BOOKKEEPING = re.compile(
    r"(.*[._/])?(time|stamps?|timestamps?|timesteps?|steps?|index|idx|id|episode|rewards?|discount|stage)(_[mnu]?s)?"
    r"|(.*[._/])?(dones?|success|intervention|candidate|exploring|terminals?|terminated|truncated|is_first|is_last)"
    r"|(actions?|next)[._/].*|.*[._/]actions?",
    re.IGNORECASE,
)
BOOKKEEPING_VECTORS = re.compile(
    r"(.*[._/])?(timestamps?|rewards?|actions?)[._/].*"
    r"|(.*[._/])?(times|ts|indices|ids|seq|timeouts?|terminations|truncations|is_pad)",
    re.IGNORECASE,
)
COUNTERS = re.compile(
    r"(.*[._/])?(frame|step|episode|time)[._]?(num|number|no|count|n?secs?|seconds)?|t|__index_level_\d+__",
    re.IGNORECASE,
)
"""Bookkeeping when they are one number. A camera may well be called `frame`, and a pose `tcp_in_base_frame`."""
INSTRUCTION = re.compile(r"task|lang|instruct|prompt|text|descri|goal|command|caption|sentence", re.IGNORECASE)
OBJECT_STATE = re.compile(r"(.*[._/])?(obj|objects?|env(ironment)?_state)([._/-].*)?", re.IGNORECASE)
STATE = re.compile(r"state|obs|qpos|joint|pos|proprio", re.IGNORECASE)
COMMAND = re.compile(r"target|command|cmd|desired|goal|ctrl|leader|master", re.IGNORECASE)
DOES_NOT_OPEN = (Cause.DAMAGED, Cause.LFS_POINTER, Cause.UNREADABLE, Cause.MISALIGNED)
OBJECT_STATE_REASON = "a simulator's object state, which a robot lacks"
SEGMENTATION = re.compile(r"(.*[._/])?(seg|segmentation|masks?)([._/].*)?", re.IGNORECASE)


def actions_by_name(keys: Collection[str]) -> list[str]:
    """`action`; or else its parts, such as `action.joints` and `action.gripper`."""
    parts = [key for key in keys if ACTION_PART.fullmatch(key) and not ACTION_METADATA.fullmatch(key)]
    return [name for name in ACTION_NAMES if name in keys][:1] or parts


def choose_action_keys(source: EpisodeSource, requested: Sequence[str] | None) -> list[str]:
    by_name = [key for key in actions_by_name(source.keys) if key in ACTION_NAMES or source.keys[key].kind == "vector"]
    unusable = [key for key in ACTION_NAMES if key in source.gaps]  # refused below, with the reason
    keys = list(requested or source.default_actions or by_name or unusable)
    require(
        keys,
        f"{source.path} has no key named 'action'. Say which with data.action_keys=[KEY], or take the next state with "
        f"data.action_from=[KEY]. Its keys are {', '.join(source.keys)}.",
    )
    check_keys(source, keys, "data.action_keys", ("vector",))
    return keys


def choose_obs_keys(
    source: EpisodeSource,
    requested: Sequence[str] | None,
    action_keys: Sequence[str],
    episodes: Sequence[int] | None = None,
) -> tuple[list[str], dict[str, str]]:
    """The observation keys for `episodes` (by default, all), and for each key that detection left out, the reason."""
    if requested is not None:
        require(requested, "data.obs_keys is empty. Name at least one key, or use null to detect them.")
        check_keys(source, requested, "data.obs_keys", MODALITIES.names())
        return list(requested), {}
    episodes = range(len(source.episode_lengths)) if episodes is None else episodes
    reasons = {key: _reason_to_skip(source, key, episodes) for key in source.keys if key not in action_keys}
    vectors = [key for key, reason in reasons.items() if not reason and source.keys[key].kind == "vector"]
    copies = {key: copied for key in vectors if (copied := actions_copied_by(source, key, action_keys, episodes))}
    for key, copied in copies.items():
        # Some recorders write the measured state as the action. Without it the policy would see no joints.
        if COMMAND.search(key) or not (STATE.search(key) or len(copies) == len(vectors)):
            reasons[key] = f"a copy of {', '.join(copied)}"

    # Keys that some episodes lack are taken, fullest first, for as long as most episodes have them all.
    absent = {key: _episodes_without(source, key) & set(episodes) for key, reason in reasons.items() if not reason}
    lost: set[int] = set()
    has_sensor = False
    for key in sorted(absent, key=lambda key: len(absent[key])):
        left = len(episodes) - len(lost | absent[key])
        if 2 * left > len(episodes) or (left and not has_sensor):
            lost |= absent[key]
            has_sensor = has_sensor or source.keys[key].kind != "text"
        else:
            reasons[key] = f"only {len(episodes) - len(absent[key])} of the {len(episodes)} episodes have it"
    if not has_sensor:
        ignored = listed([f"{key} ({reason})" for key, reason in reasons.items() if reason])
        headline = f"Found no observations in {source.path}. " + f"It has {ignored}. " * bool(ignored)
        raise UserError("\n".join([f"{headline}Name them with data.obs_keys=[KEY].", *map(str, source.problems[-3:])]))
    return [key for key, reason in reasons.items() if not reason], {k: why for k, why in reasons.items() if why}


def actions_copied_by(
    source: EpisodeSource, key: str, action_keys: Sequence[str], episodes: Sequence[int]
) -> Sequence[str]:
    """The action key that this vector equals throughout, or all of them if it equals them joined. Else empty."""

    def flat(names: Sequence[str], episode: int) -> np.ndarray:
        length = source.episode_lengths[episode]
        with np.errstate(over="ignore"):  # float32 is what training sees, and what a copy may have been stored as
            return np.hstack([source.read(name, episode, 0, length).reshape(length, -1) for name in names], dtype="f4")

    compared = readable(source, [key, *action_keys], episodes)
    compared = compared[:: len(compared) // MAX_COMPARED + 1]
    for names in [*([action] for action in action_keys), action_keys] if compared else []:
        same_width = joined_width(source, [key]) == joined_width(source, names)
        if same_width and all(np.array_equal(flat([key], e), flat(names, e), equal_nan=True) for e in compared):
            return names
    return []


def is_broken_sensor(source: EpisodeSource, key: str) -> bool:
    """Whether an observation was recorded, but does not open or fit. Only the user may choose to train without it."""
    gaps = source.gaps.get(key, {}).values()
    failed = sum(gap.cause in DOES_NOT_OPEN or (isinstance(gap, Fault) and key not in source.keys) for gap in gaps)
    is_lost = failed > (len(source.episode_lengths) / 2 if key in source.keys else 0)
    return is_lost and key not in source.not_observed and not BOOKKEEPING.fullmatch(key)


def object_state(source: EpisodeSource, obs_keys: Sequence[str]) -> list[str]:
    """The vectors that only a simulator knows, if a camera or a cloud is observed that could stand in for them."""
    vectors = [key for key in obs_keys if source.keys[key].kind == "vector"]
    can_see = any(source.keys[key].modality.group != "vectors" for key in obs_keys)
    return [key for key in vectors if can_see and OBJECT_STATE.fullmatch(key)]


def episodes_with(source: EpisodeSource, keys: Sequence[str], episodes: Sequence[int]) -> set[int]:
    """Those of `episodes` that have all `keys`. The others are named, and a fault in any key is refused."""
    without = {key: lacking for key in keys if (lacking := _episodes_without(source, key).intersection(episodes))}
    kept = set(episodes).difference(*without.values())
    for key in keys:
        if faulty := sorted(kept.intersection(source.gaps.get(key, ()))):
            has_others = bool(readable(source, keys, kept))
            others = f"train on the other episodes with data.train_mask={INTACT}, or " * has_others
            raise UserError(
                f"Cannot use '{key}' in episode {source.label(faulty[0])}. {source.gaps[key][faulty[0]]}\n"
                f"Or {others}leave it out of data.obs_keys."
            )
    if not kept:
        key = next(key for key in keys if episodes[0] in source.gaps.get(key, {}))
        raise UserError(
            f"None of the chosen episodes has all of {', '.join(keys)}. Episode {source.label(episodes[0])} lacks "
            f"'{key}'. {source.gaps[key][episodes[0]]} Or change data.obs_keys or data.episodes."
        )
    if without:
        log.warning(
            f"Leaving out {named(source, sorted(set(episodes) - kept))}, for lack of {listed(list(without))}. "
            "To use every episode, leave that out of data.obs_keys."
        )
    return kept


def _episodes_without(source: EpisodeSource, key: str) -> set[int]:
    return {episode for episode, reason in source.gaps.get(key, {}).items() if not isinstance(reason, Fault)}


def _reason_to_skip(source: EpisodeSource, key: str, episodes: Sequence[int]) -> str:
    kind, width = source.keys[key].kind, joined_width(source, [key])
    if key in source.not_observed:
        return source.not_observed[key]
    if kind == OTHER:
        return "of no known kind; data.kinds can name one"
    if (
        key in ACTION_NAMES
        or BOOKKEEPING.fullmatch(key)
        or (kind == "vector" and BOOKKEEPING_VECTORS.fullmatch(key))
        or (width == 1 and COUNTERS.fullmatch(key))
    ):
        return "not an observation, by its name"
    if kind == "depth" and SEGMENTATION.fullmatch(key):
        return "a segmentation, by its name"
    if kind == "text" and not INSTRUCTION.search(key):  # dates, file names, operators
        return "not an instruction, by its name"
    if kind == "text" and (having := readable(source, [key], episodes)):
        first = source.read(key, having[0], 0, 1)[0]
        if all((source.read(key, e, 0, source.episode_lengths[e]) == first).all() for e in having):
            return "the same sentence throughout"
    return ""


def check_keys(source: EpisodeSource, keys: Sequence[str], setting: str, kinds: Sequence[str]) -> None:
    require(len(set(keys)) == len(keys), f"{setting} names a key twice: {list(keys)}.")
    for key in keys:
        if key not in source.keys and (gaps := source.gaps.get(key)):
            problem, *_ = group_by_cause((source.label(episode), gap) for episode, gap in gaps.items()).values()
            raise UserError(f"Cannot use '{key}', which {setting} asks for. {problem}")
        require(
            key in source.keys,
            f"{source.path} has no key '{key}', which {setting} asks for. {suggest(key, source.keys)} "
            "(With data.path alone, the keys are detected.)",
        )
        info = source.keys[key]
        require(
            info.kind in kinds,
            f"'{key}' is {info.dtype} of shape {info.shape}, which is no {' or '.join(kinds).replace('_', ' ')}. "
            f"Take it out of {setting}, or name its kind in data.kinds.",
        )
