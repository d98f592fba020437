"""What `data.screen` does: it leaves out the episodes that nobody would want imitated, and stops at a `Conflict`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from diffpolicy.data.outcomes import failed_episodes
from diffpolicy.data.problems import Conflict, Problem
from diffpolicy.data.source import EpisodeSource, named, stored_keys
from diffpolicy.data.units import Ranges
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require

AS_IT_IS = "To train on the data as it is, add data.screen=false."
MIN_ACTED = 0.05  # of an action's range; less is a resting hand's jitter, which a robot may not follow

Spoilt = Mapping[str, Mapping[int, str]]
"""Key -> episode -> what is wrong with it, as in `EpisodeSource.spoilt`."""
SensorCheck = Callable[[EpisodeSource, Sequence[str], Sequence[int]], Spoilt]
"""Takes the observed keys and the episodes."""


def report(problems: Iterable[Problem], stops: bool) -> None:
    for problem in problems:
        if stops and isinstance(problem, Conflict):
            raise UserError(f"{problem}\n{AS_IT_IS}")
        log.warning(str(problem))


def declared_spoilt(source: EpisodeSource, keys: Iterable[str]) -> dict[str, dict[int, str]]:
    """What the reader found wrong with these keys, or with the stored ones that they are made from."""
    stored = {key: stored_keys(source, [key]) for key in ("", *keys)}
    return {key: {e: why for part in stored[key] for e, why in source.spoilt.get(part, {}).items()} for key in stored}


def mostly_spoilt(
    source: EpisodeSource, spoilt: Spoilt, obs_keys: Sequence[str], episodes: Collection[int]
) -> dict[str, str]:
    """The observations to do without rather than lose most episodes, each with the reason."""
    reasons = {}
    for key in obs_keys:
        if 2 * len(found := [why for e, why in spoilt.get(key, {}).items() if e in episodes]) > len(episodes):
            reasons[key] = f"{found[0]} in {len(found)} of the {len(episodes)} episodes"
    left = {source.keys[key].modality.group for key in obs_keys if key not in reasons}
    for key, reason in reasons.items():
        require(
            source.keys[key].modality.group in left,
            f"'{key}' is {reason}, and nothing else of its kind is observed. Repair it, or name the keys to train "
            f"on in data.obs_keys.\n{AS_IT_IS}",
        )
    return reasons


def stuck_episodes(
    ranges: Mapping[str, Mapping[int, Ranges]], obs_keys: Sequence[str], action_keys: Sequence[str]
) -> list[int]:
    """Those in which the actions move and no observed number does, unless that is usual in this dataset."""

    def changing(keys: Sequence[str], share: float = 0) -> set[int]:
        least = {key: share * Ranges.over(list(ranges[key].values())).span for key in keys if ranges.get(key)}
        return {episode for key in least for episode, own in ranges[key].items() if (own.span > least[key]).any()}

    # A lone gripper may well rest, and an episode with a NaN has no ranges.
    vectors, acting = [ranges[key] for key in obs_keys if ranges.get(key)], changing(action_keys, MIN_ACTED)
    width = sum(len(next(iter(each.values())).low) for each in vectors)
    stuck = sorted(acting.intersection(*vectors) - changing(obs_keys))
    return stuck if width > 1 and 2 * len(stuck) < len(acting) else []


def sound_episodes(
    source: EpisodeSource, datasets: Sequence[EpisodeSource], episodes: set[int], spoilt: Spoilt, stuck: Sequence[int]
) -> set[int]:
    """Those of `episodes` that are left once it has been said why the others are not. `source` joins `datasets`."""
    reasons, first = defaultdict[str, list[int]](list), 0
    for dataset in datasets:  # a join drops a flag that only some have, and a stride may skip the frame that has it
        reasons["marked as failed"] += [first + e for e in failed_episodes(dataset) if first + e in episodes]
        first += len(dataset.episode_lengths)
    reasons["the state never changes, although the actions do"] = list(stuck)
    for key, found in spoilt.items():
        for episode in sorted(episodes & found.keys()):
            reasons[f"'{key}' is " * bool(key) + found[episode]].append(episode)
    sound = episodes.difference(*reasons.values())
    causes = "; ".join(reason for reason, bad in reasons.items() if bad)
    require(sound, f"Every episode would be left out: {causes}. Repair that, or change data.obs_keys.\n{AS_IT_IS}")
    for reason, bad in reasons.items():
        if bad:
            log.warning(f"Leaving out {named(source, bad)}: {reason}. {AS_IT_IS}")
    return sound


def without_refitted(source: EpisodeSource, keys: Sequence[str], episodes: set[int]) -> set[int]:
    """Runs from before `data.screen` left out the few episodes whose cameras did not fit, and must resume so."""
    refitted = episodes & {episode for key in stored_keys(source, keys) for episode in source.refitted.get(key, ())}
    if not 0 < len(refitted) < len(episodes) / 2:
        return episodes
    reason = "data.screen=false repairs no camera that is a few frames off"
    log.warning(f"Leaving out {named(source, sorted(refitted))}: {reason}.")
    return episodes - refitted
