"""Opens the data that the settings name, and says what was found."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from diffpolicy.config.settings import DataSettings
from diffpolicy.data import limits, screening, selection, split, views
from diffpolicy.data.arrays import Episodes
from diffpolicy.data.cache.housekeeping import outside
from diffpolicy.data.fingerprints import Split, Summary, describe_copies, find_copies, summarise, true_copies
from diffpolicy.data.formats import open_source, task_folders
from diffpolicy.data.joining import ColumnNames, JoinedSource, in_policy_order
from diffpolicy.data.noise import Noise, drifting_columns, noise_columns
from diffpolicy.data.problems import Conflict, Problem
from diffpolicy.data.profile import Profile, profile_actions, read_trajectory
from diffpolicy.data.screening import report
from diffpolicy.data.selection import ACTION_NAMES
from diffpolicy.data.source import EpisodeSource, View, episode_numbers, joined_width, readable, stored_keys
from diffpolicy.data.units import Ranges, check_pairing, check_values
from diffpolicy.data.views import TASK, AliasedSource, with_kinds
from diffpolicy.data.waits import Pixels, Waits, find_waits
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require, suggest
from diffpolicy.utils.text import counted, listed


@dataclass(frozen=True)
class Dataset:
    source: EpisodeSource
    obs_keys: list[str]
    action_keys: list[str]
    training: list[int]
    validation: list[int]
    episode_weights: list[float] | None = None
    """For each training episode, how often its frames are drawn relative to others'. None: all alike."""
    cache_dir: Path | None = None
    fingerprints: Mapping[int, str] = field(default_factory=dict)
    ranges: Mapping[str, Ranges] = field(default_factory=dict)
    """Of each action key and observed vector, before any stride."""
    origins: views.Origins = field(default_factory=dict)
    """Already subtracted from what `source` gives."""
    robot_settings: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def profile(self) -> Profile:
        """Of the training episodes."""
        found = profile_actions(self.source, self.obs_keys, self.action_keys, self.training)
        return replace(found, robot=found.robot.with_settings(self.robot_settings))

    @cached_property
    def noise(self) -> Noise:
        """The observed columns that hold only noise or drift in the training episodes, and their means."""
        found = noise_columns(self.source, _vectors(self.source, self.obs_keys), self.action_keys, self.training)
        return found | drifting_columns(self.profile)

    @cached_property
    def tasks(self) -> list[list[int]]:
        """The training episodes of each instruction."""
        texts, found = [key for key in self.obs_keys if self.source.keys[key].kind == "text"], defaultdict(list)
        for episode in self.training:
            found[str(self.source.read(texts[0], episode, 0, 1)[0]) if texts else ""].append(episode)
        return list(found.values())

    def waits(self, episodes: Sequence[int], pixels: Pixels | None = None) -> list[Waits]:
        keys = self.profile.keys()
        return find_waits(
            self.profile, [read_trajectory(self.source, keys, self.action_keys, e) for e in episodes], pixels
        )


class Pretrained(NamedTuple):
    """What a policy that is being fine-tuned brings to the choice of keys and episodes."""

    kinds: Mapping[str, str]
    """Of its observations."""
    split: Split | None
    knows_data: bool
    """Whether it learnt from this dataset, so that what it does not observe was left out on purpose."""


def open_dataset(
    data: DataSettings,
    first: str | Path | Episodes,
    labels: Sequence[str] = (),
    *,
    order: ColumnNames | None = None,
    only: Collection[str] | None = None,
    resumes: bool = False,
    pretrained: Pretrained | None = None,
    complete: Callable[[EpisodeSource], EpisodeSource] = View,
    check_sensors: screening.SensorCheck = lambda source, keys, episodes: {},
) -> Dataset:
    """`first` stands for `data.path`. Detection leaves `labels` out of the observations.

    Named columns are put in the `order` of a policy. `only` picks episodes by fingerprint. A run that `resumes` keeps
    its split, whatever is wrong with it. `complete` lets a simulator add to each dataset, and `check_sensors`
    finds the episodes whose cameras failed. A `pretrained` policy keeps its observations, and its episodes their sides.
    """
    sources, simulated = open_sources(data, first, complete, pretrained.kinds if pretrained else (), order)
    source = sources[0]
    if len(sources) > 1:
        source = JoinedSource(sources)
        report(source.problems, data.screen)
        for key, reason in source.left_out.items():
            if key not in (*source.not_observed, *ACTION_NAMES):
                log.info(f"Unshared  {key}: {reason}")
    action_keys = selection.choose_action_keys(source, data.action_keys)
    if pretrained and order and order.action_dim != joined_width(source, action_keys):
        order = None  # it is another robot's
    if order:
        source = in_policy_order(source, order, action_keys)
        report(source.problems, data.screen)
        source = views.shifted(source, order.origins, action_keys)
    parts = split.apply_masks(data, sources, _wanted_episodes(data, source, action_keys, only))
    chosen = sorted(episode for part in parts for episode in part.episodes)
    require(chosen, "No episode is left by data.episodes, data.exclude and the masks together. Loosen one of them.")

    obs_keys, skipped = _observations(data, source, action_keys, chosen, pretrained)
    spoilt = screening.declared_spoilt(source, [*action_keys, *obs_keys])
    if data.screen:
        for key, found in check_sensors(source, [key for key in obs_keys if key not in simulated], chosen).items():
            spoilt[key] |= found
    if data.screen and data.obs_keys is None:
        skipped |= screening.mostly_spoilt(source, spoilt, obs_keys, set(chosen))
        obs_keys = [key for key in obs_keys if key not in skipped]
    if data.obs_keys is None and any(key in (*skipped, *labels) for each in sources for key in each.timed_by):
        # A resume will name only these keys, and must get the same steps.
        _log_ignored(source, skipped)
        named = data.model_copy(update={"obs_keys": [key for key in obs_keys if key not in labels]})
        return open_dataset(
            named, first, labels, order=order, pretrained=pretrained, complete=complete, check_sensors=check_sensors
        )

    read_keys = [*action_keys, *obs_keys]
    obs_keys = [key for key in obs_keys if data.obs_keys or key not in labels]
    usable = selection.episodes_with(source, read_keys, chosen)
    if not data.screen and only is None:
        usable = screening.without_refitted(source, obs_keys, usable)
    size = 4 * joined_width(source, _vectors(source, read_keys)) * sum(source.episode_lengths[e] for e in usable)
    fix = "They are held in memory: use fewer with data.episodes, data.stride or data.obs_keys."
    limits.check_limit("This run", size // data.stride, limits.VECTOR_BYTES, "bytes of vectors", fix)
    vectors = [*action_keys, *_vectors(source, obs_keys)]
    summary, origins = summarise(source, vectors, sorted(usable)), order.origins if order else {}
    if data.screen and not order and (origins := views.choose_origins(summary.ranges, action_keys)):
        log.info(f"Shifts    {listed(list(origins))}: measured from an origin, or float32 would lose the motion")
        source = views.shifted(source, origins, action_keys)
        summary = summarise(source, vectors, sorted(usable))

    recorded, source = source, source if data.stride == 1 else views.StridedSource(source, data.stride)
    if data.screen:
        # A reader may have found more as it read.
        report((problem for each in sources for problem in each.problems if isinstance(problem, Conflict)), stops=True)
        stuck = screening.stuck_episodes(summary.ranges, obs_keys, action_keys)
        spoilt = {key: found for key, found in spoilt.items() if key not in skipped}
        usable = screening.sound_episodes(source, sources, usable, spoilt, stuck)
        summary = summary.of(usable)
    report(_check_values(source, summary, parts, obs_keys, action_keys), data.screen)

    texts = [key for key in obs_keys if data.by_task and source.keys[key].kind == "text"]
    tasks = {episode: str(source.read(texts[0], episode, 0, 1)[0]) for episode in usable if texts}
    sides = _earlier_sides(recorded, pretrained, action_keys, summary) if pretrained else {}
    numbers = episode_numbers(source)
    training, validation = split.divide(data, parts, usable, numbers, tasks, sides)
    copies = find_copies(summary.row_hashes)
    if duplicates := true_copies(recorded, copies, [key for key in read_keys if key not in simulated]):
        log.warning(describe_copies(source, duplicates))
    originals = {episode: summary.fingerprints[copies.get(episode, episode)] for episode in usable}
    training, validation = split.hold_out_duplicates(source, training, validation, originals, may_move=not resumes)
    training = split.subsample(training, data.max_train_episodes)
    frames = sum(source.episode_lengths[episode] for episode in training)
    if only is None:
        log.info(f"Episodes  {len(training)} to train on ({frames:,} frames), {len(validation)} to validate")
    if validation:
        held_out = ", ".join(str(numbers[episode]) for episode in validation)
        log.info(f"Held out  episode{'s' * (len(validation) > 1)} {held_out}")
    _log_ignored(source, skipped)
    weights = (
        split.dataset_weights(source, parts, training, data.weights)
        if data.weights and len(sources) > 1
        else split.task_weights(source, tasks if only is None else {}, training)
    )
    cache_dir = outside(data.cache_dir, [each.path for each in sources])
    ranges = {key: Ranges.over(list(own.values())) for key, own in summary.ranges.items() if own}
    return Dataset(
        source, obs_keys, action_keys, training, validation, weights, cache_dir, summary.fingerprints, ranges, origins
    )


def open_sources(
    data: DataSettings,
    first: str | Path | Episodes,
    complete: Callable[[EpisodeSource], EpisodeSource],
    usual_keys: Collection[str],
    order: ColumnNames | None,
) -> tuple[list[EpisodeSource], set[str]]:
    """Each dataset, and the keys that `complete` added."""
    folders: list[tuple[Any, list[Path]]] = [(given, task_folders(given)) for given in (first, *data.more_paths)]
    locations = [location for given, own in folders for location in own or [given]]
    count, has_folders = len(locations), any(own for _, own in folders)
    is_asked = TASK in (data.obs_keys or usual_keys)
    require(
        data.weights is None or len(data.weights) == count,
        f"data.weights has {len(data.weights or ())} numbers for {count} datasets. "
        "Give one for data.path, then one for each of data.more_paths.",
    )
    sources: list[EpisodeSource] = []
    simulated: set[str] = set()
    wanted = [*(data.obs_keys or usual_keys), *(data.action_keys or ()), *(data.action_from or ())]
    for location in locations:
        source: EpisodeSource = View(open_source(location, data))
        source.fps = data.fps or source.fps
        lengths, rate = source.episode_lengths, f" at {source.fps:g} fps" if source.fps else ""
        log.info(f"Data      {source.path}")
        size = f"{counted(len(lengths), 'episode')}, {counted(sum(lengths), 'frame')}"
        log.info(f"Format    {source.format}: {size}{rate}")
        report(source.problems, data.screen)
        source = AliasedSource(with_kinds(source, data.kinds), data.aliases)
        stored = AliasedSource(source, _implicit_aliases(source, wanted))
        source = with_kinds(complete(stored), data.kinds)
        simulated |= source.keys.keys() - stored.keys.keys()
        if isinstance(location, str | Path) and TASK not in (*source.keys, *source.gaps):
            # `tasks/open_the_drawer.zarr` is "open the drawer".
            name = re.sub(r"[_-]+", " ", re.sub(r"(\.[a-z]\w*)+$", "", Path(location).absolute().name))
            # A lone dataset's name may be anything, such as "trials".
            if has_folders or (is_asked and (count > 1 or (order and name in order.sentences))):
                log.info(f"Task      {name!r}, after its name")
                source = views.NamedSource(source, name)
        if data.action_from:
            source = views.NextStateSource(source, data.action_from, data.stride)
        wanted += [name for name in ACTION_NAMES if name in source.keys]
        sources.append(source)
    if data.stride > 1:
        rate = f"{sources[0].fps / data.stride:g} Hz" if sources[0].fps else f"1/{data.stride} of the recorded rate"
        log.info(
            f"Stride    1 frame in {data.stride}: run the policy at {rate}. Actions must be targets, not increments"
        )
    return sources, simulated


def _implicit_aliases(source: EpisodeSource, wanted: Sequence[str]) -> dict[str, str]:
    """`eef_pos` stands for `obs/eef_pos` if only one observation ends so, and `action` for `actions`."""
    observed = [key for key in source.keys if key not in source.not_observed]
    matches = {
        name: [key for key in source.keys if key in ACTION_NAMES]
        if name in ACTION_NAMES
        else [key for key in observed if key.endswith(f"/{name}")]
        for name in wanted
    }
    return {name: keys[0] for name, keys in matches.items() if len(keys) == 1}


def _wanted_episodes(
    data: DataSettings, source: EpisodeSource, action_keys: Sequence[str], only: Collection[str] | None
) -> set[int]:
    numbers = episode_numbers(source)
    wanted = set(split.choose_episodes(numbers, data.episodes)) - set(
        split.positions_of(numbers, data.exclude, "data.exclude")
    )
    if only is None:
        return wanted
    keys = [*action_keys, *_vectors(source, data.obs_keys or ())]
    found = {e for e, known in summarise(source, keys, readable(source, keys)).fingerprints.items() if known in only}
    require(found, f"{source.path} no longer has the run's episodes as they were. To score others, add data.path=PATH.")
    return found


def _observations(
    data: DataSettings,
    source: EpisodeSource,
    action_keys: Sequence[str],
    episodes: Sequence[int],
    pretrained: Pretrained | None,
) -> tuple[list[str], dict[str, str]]:
    """The keys to observe, and why detection left out each of the others."""
    obs_keys, skipped = selection.choose_obs_keys(source, data.obs_keys, action_keys, episodes)
    if data.obs_keys is None:
        if data.hide_object_state:
            skipped |= dict.fromkeys(selection.object_state(source, obs_keys), selection.OBJECT_STATE_REASON)
            obs_keys = [key for key in obs_keys if key not in skipped]
        if pretrained:
            detected, obs_keys = obs_keys, _keys_to_fine_tune(source, obs_keys, pretrained)
            skipped |= dict.fromkeys(detected, "the policy in init_from does without; data.obs_keys can add it")
            skipped = {key: reason for key, reason in skipped.items() if key not in obs_keys}
        broken = [key for key in source.gaps if key not in obs_keys and selection.is_broken_sensor(source, key)]
        if broken and not (pretrained and set(obs_keys) == set(pretrained.kinds)):
            key, setting = broken[0], quote(f"data.obs_keys={json.dumps(obs_keys, ensure_ascii=False)}")
            problem = next(iter(source.gaps[key].values()))
            raise UserError(f"Cannot use '{key}'. {problem}\nTo train without it, add {setting}")
    for key in data.kinds:
        is_known = key in source.keys or (pretrained and key in pretrained.kinds)
        require(is_known, f"data.kinds names '{key}', which the data lacks. {suggest(key, source.keys)}")
    return obs_keys, skipped


def _keys_to_fine_tune(source: EpisodeSource, detected: Sequence[str], pretrained: Pretrained) -> list[str]:
    """The policy's own, and new sensors and instructions. New vectors only stand in for missing ones."""
    kept = [key for key in pretrained.kinds if key in source.keys]
    new = [key for key in detected if key not in stored_keys(source, kept)]
    if all(key in kept for key, kind in pretrained.kinds.items() if kind == "vector"):
        new = [key for key in new if source.keys[key].kind != "vector"]
    is_blind = set(pretrained.kinds.values()) <= {"vector", "text"}
    if (pretrained.knows_data or is_blind) and len(kept) == len(pretrained.kinds):  # then it was meant to do without
        new = [key for key in new if source.keys[key].kind == "text"]
    return [*kept, *new] or list(detected)


def _earlier_sides(
    source: EpisodeSource, pretrained: Pretrained, action_keys: Sequence[str], summary: Summary
) -> dict[int, bool]:
    """For each episode that the policy's run had, whether it was held out."""
    if not (earlier := pretrained.split):
        return {}
    keys = [*action_keys, *_vectors(source, pretrained.kinds)]
    if keys != list(summary.ranges):  # which the fingerprints depend on
        summary = summarise(source, keys, readable(source, keys, summary.fingerprints))
    known = earlier.trained | earlier.held_out
    return {episode: each not in earlier.trained for episode, each in summary.fingerprints.items() if each in known}


def _vectors(source: EpisodeSource, keys: Collection[str]) -> list[str]:
    return sorted(key for key in keys if key in source.keys and source.keys[key].kind == "vector")


def _check_values(
    source: EpisodeSource,
    summary: Summary,
    parts: Sequence[split.Part],
    obs_keys: Sequence[str],
    action_keys: Sequence[str],
) -> Iterator[Problem]:
    datasets = [(part.path, own) for part in parts if (own := part.episodes & summary.fingerprints.keys())]
    for key, ranges in summary.ranges.items():
        yield from check_values(source, key, ranges, datasets)
    if len(datasets) > 1:
        yield from check_pairing(source, obs_keys, action_keys, datasets)
    for key in _vectors(source, obs_keys):
        if copied := selection.actions_copied_by(source, key, action_keys, list(summary.fingerprints)):
            yield Problem(
                f"'{key}' is observed, and {', '.join(copied)} is an exact copy of it. So the first action of each "
                "chunk only repeats the state, and the robot lags a step. If you can, record the commands instead."
            )


def _log_ignored(source: EpisodeSource, reasons: dict[str, str]) -> None:
    alike = defaultdict(list)
    for key, reason in reasons.items():
        alike[reason].append(key)
    for reason, keys in alike.items():
        others = {key.split("/")[0] for key in source.keys if key not in keys}
        names = dict.fromkeys(key if key.split("/")[0] in others else re.sub(r"/.*", "/*", key) for key in keys)
        log.info(f"Ignores   {', '.join(names)}: {reason}")
