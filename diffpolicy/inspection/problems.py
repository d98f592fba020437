"""A survey's findings in words, and what training must leave out because of them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from diffpolicy.data.source import Fault
from diffpolicy.inspection.survey import PICTURED, Survey
from diffpolicy.inspection.vectors import Spot
from diffpolicy.utils.text import counted, listed, number

SHORT_EPISODE = 16  # the default horizon


@dataclass(frozen=True)
class Plan:
    """What can be trained on."""

    obs_keys: list[str] = field(default_factory=list)
    bad_episodes: set[int] = field(default_factory=set)
    obstacle: str = ""
    """Why nothing can be."""


def plan_training(survey: Survey) -> Plan:
    """Leaves out an observation that is broken in most episodes, and otherwise the episodes that are broken."""
    if survey.refusal:
        usable = survey.keys_of("vector", "image", "depth", "point_cloud")
        action_can_be_named = not survey.action_keys and survey.vectors and len(usable) > 1
        return Plan(obstacle="" if action_can_be_named else survey.refusal)
    count, gaps = len(survey.source.episode_lengths), survey.source.gaps
    broken, sound = {}, []
    for key in survey.used_keys:
        declared = {episode for episode, reason in gaps.get(key, {}).items() if isinstance(reason, Fault)}
        found = {
            *survey.reader.failures.get(key, ()),
            *(survey.vectors[key].not_finite if key in survey.vectors else ()),
        }
        looked_at = survey.probed if key in survey.keys_of(*PICTURED) else {span.episode for span in survey.spans}
        broken[key] = declared | found
        if key in survey.obs_keys and len(declared) / count + len(found) / len(looked_at) <= 0.5:
            sound.append(key)
    obs_keys = sound if set(sound) - survey.texts.keys() else survey.obs_keys
    bad_episodes = set().union(*(broken[key] for key in survey.action_keys + obs_keys))
    if len(bad_episodes.union(*(gaps.get(key, ()) for key in survey.action_keys + obs_keys))) == count:
        return Plan(
            obstacle="Every episode has an action or observation that is unreadable or not finite. Repair them."
        )
    return Plan(obs_keys, bad_episodes)


def find_problems(survey: Survey) -> list[str]:
    """The gravest first."""
    checks = (_unreadable, _not_finite, _pictures, _clocks, _jumps, _idle, _constant, _short)
    found = [
        *survey.refusal.split("\n"),
        *survey.source.problems,
        *(problem for check in checks for problem in check(survey)),
    ]
    return list(dict.fromkeys(filter(None, found)))


def _unreadable(survey: Survey) -> Iterator[str]:
    for key, reasons in survey.reader.failures.items():
        yield f"'{key}' cannot be read in {_episodes(survey, reasons)}. {reasons[min(reasons)]}"


def _not_finite(survey: Survey) -> Iterator[str]:
    for key, columns in survey.vectors.items():
        if spots := columns.not_finite:
            yield (
                f"'{key}' has a NaN or an infinity in {counted(columns.bad_frames, 'frame')} of "
                f"{_episodes(survey, spots)}; the first is at {_place(survey, key, spots[min(spots)])}. "
                + ("Repair it, or leave it out." if key in survey.used_keys else "Training does not read this key.")
            )


def _pictures(survey: Survey) -> Iterator[str]:
    for (key, fault), episodes in survey.faulty_pictures.items():
        yield (
            f"'{key}' {fault} in {_episodes(survey, episodes)}, of the {len(survey.probed)} whose first, middle and "
            "last frames were read. Check the sensor, or leave the key out of data.obs_keys."
        )


def _clocks(survey: Survey) -> Iterator[str]:
    for key, spots in survey.late.items():
        first = spots[0]
        yield (
            f"'{key}' is uneven in {_episodes(survey, (spot.episode for spot in spots))}: frame {first.frame} of "
            f"episode {survey.source.label(first.episode)} comes after {first.size:.1f} times the usual interval. "
            "Frames may have been dropped; training assumes even steps."
        )


def _jumps(survey: Survey) -> Iterator[str]:
    for key, columns in survey.vectors.items():
        if columns.jumps:
            worst = max(columns.jumps, key=lambda spot: spot.size / columns.range[spot.column])
            wraps = any(math.isclose(worst.size, turn, rel_tol=0.03) for turn in (math.tau, 360))
            yield (
                f"'{key}' jumps in {_episodes(survey, (spot.episode for spot in columns.jumps))}. The largest is at "
                f"{_place(survey, key, worst)}: {number(worst.size)} in one step, "
                f"{worst.size / columns.range[worst.column]:.0%} of its range. "
                + (
                    "That looks like an angle wrapping round."
                    if wraps
                    else "Look for a glitch, a reset or a sign flip."
                )
            )


def _idle(survey: Survey) -> Iterator[str]:
    if survey.idle:
        longest = max(survey.idle, key=lambda span: span.stop - span.start)
        share = sum(span.stop - span.start for span in survey.idle) / survey.frames_read
        yield (
            f"The robot is idle for {share:.1%} of the frames, in {_episodes(survey, (s.episode for s in survey.idle))}"
            f"; longest in episode {survey.source.label(longest.episode)}, frames {longest.start} to "
            f"{longest.stop - 1}. A policy that learns to wait can get stuck: trim pauses that the task does not need."
        )


def _constant(survey: Survey) -> Iterator[str]:
    for key, columns in survey.vectors.items():
        names = [survey.column_name(key, column) for column in np.flatnonzero(columns.constant).tolist()]
        if names and key in survey.used_keys and columns.frames > 1:
            effect = "will never change" if key in survey.action_keys else "learns nothing from"
            width = len(columns.low)
            where = f" in {len(names)} of its {width} columns ({listed(names)})" if width > 1 else ""
            yield (
                f"'{key}' is constant{where}. "
                f"Training copes, and the policy {effect} {'them' if len(names) > 1 else 'it'}."
            )


def _short(survey: Survey) -> Iterator[str]:
    lengths = survey.source.episode_lengths
    if short := [episode for episode, length in enumerate(lengths) if length < SHORT_EPISODE]:
        yield (
            f"There are fewer than {SHORT_EPISODE} frames, the default horizon, in {_episodes(survey, short)}. "
            "If recording was cut off, choose the others with data.episodes."
        )
    if len(lengths) == 1:
        yield "There is only one episode, so none can be held out to judge a policy on. Record more."


def _episodes(survey: Survey, episodes: Iterable[int]) -> str:
    labels = [survey.source.label(episode) for episode in sorted(set(episodes))]
    return f"episode {labels[0]}" if len(labels) == 1 else f"{len(labels):,} episodes ({listed(labels)})"


def _place(survey: Survey, key: str, spot: Spot) -> str:
    label, column = survey.source.label(spot.episode), survey.column_name(key, spot.column)
    return f"episode {label}, frame {spot.frame}, column {column}"
