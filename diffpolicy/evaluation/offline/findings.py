"""The faults that recorded episodes can show. `scripts/validate_verdict.py` tests the thresholds against rollouts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from diffpolicy.evaluation.offline.chunks import PHASES, Errors
from diffpolicy.evaluation.offline.probes import Pair
from diffpolicy.evaluation.statistics import Estimate, ratio_of_means, success_rate
from diffpolicy.utils.text import listed

MAX_TRAINING_ERROR, MAX_ERROR = 0.38, 0.75  # of the average plan's
MAX_GAP = 2.5  # held-out error over training error
MIN_SCENE_GAIN = 1.4
MIN_GRIPPER_TRAVEL, MIN_GRIPPER_DEPTH, MIN_START = 0.25, 0.75, 0.25  # of the demonstrations'
MAX_STALLS = 0.5  # of the episodes


class Finding(NamedTuple):
    name: str
    evidence: str
    estimate: Estimate | None
    remedy: str


@dataclass(frozen=True)
class Evidence:
    """Each measure by episode, so that it has an interval, and can be taken for one task."""

    labels: list[str]
    spreads: np.ndarray
    """(A,): standard deviations, by which columns of any unit count alike."""
    steps: int
    """Those that are executed."""
    errors: dict[str, Errors]
    """Of `policy`, `hold_still` and `average_plan`."""
    training_errors: dict[str, Errors]
    """Of `policy` and `average_plan`, on episodes that it trained on. Empty if none are at hand."""
    scene: tuple[list[str], Errors] | None
    grippers: dict[int, tuple[Pair, Pair, Pair]]
    starts: np.ndarray


def findings(evidence: Evidence, episodes: np.ndarray, trained: np.ndarray) -> list[Finding]:
    """From the scored `episodes` and the `trained` ones that these masks select."""
    weights = 1 / np.where(evidence.spreads > 0, evidence.spreads, np.inf)
    causes, grippers = _learning_faults(evidence, episodes, trained, weights), dict(_gripper_faults(evidence, episodes))
    if grippers and not (causes and causes[0].name == "few_demonstrations"):
        weights[list(grippers)] = 0  # or a gripper's own fault would be blamed on the training
        causes = _learning_faults(evidence, episodes, trained, weights)
    is_explained = any(each.name in ("undertrained", "few_demonstrations") for each in causes)
    found = causes if is_explained else [*causes, *grippers.values()]
    stalls = [ours < MIN_START * theirs for ours, theirs in evidence.starts[episodes] if theirs > 0]
    if stalls and (share := success_rate(stalls)).mean >= MAX_STALLS:
        text = f"It stays near its starting pose in {share.describe('.0%')} of the episodes."
        found.append(Finding("stalls", text, share, "Train with data.trim_idle=true, or raise process.noise_scale."))
    return found


def _gripper_faults(evidence: Evidence, episodes: np.ndarray) -> Iterator[tuple[int, Finding]]:
    for column, pairs in evidence.grippers.items():
        speed, *ends = (ratio_of_means(ours[episodes], theirs[episodes]) for ours, theirs in pairs)
        name, depth = evidence.labels[column], min(filter(None, ends), key=lambda each: each.mean, default=None)
        if depth and depth.mean < MIN_GRIPPER_DEPTH:
            text = f"{name} goes only {depth.describe('.0%')} of the demonstrated way."
            remedy = f"Check robot.{column}.low and robot.{column}.high, and that all episodes grip alike."
            yield column, Finding("shallow_gripper", text, depth, remedy)
        elif speed and speed.mean < MIN_GRIPPER_TRAVEL:
            text = f"{name} is late: it makes {speed.describe('.0%')} of a demonstrated move in time."
            yield column, Finding("late_gripper", text, speed, f"Raise robot.{column}.max_step, or train for longer.")


def _learning_faults(evidence: Evidence, scored: np.ndarray, trained: np.ndarray, weights: np.ndarray) -> list[Finding]:
    """A policy that is undertrained, or has memorised its data, also seems blind. Causes come before symptoms."""
    if not weights.any():
        return []
    ours, still, average = (
        evidence.errors[name].of(scored).by_episode(evidence.steps, weights=weights)
        for name in ("policy", "hold_still", "average_plan")
    )
    blind, fit, gap = [*_blindness(evidence, scored, weights)], None, None
    if trained.any():
        own, usual = (
            evidence.training_errors[name].of(trained).by_episode(evidence.steps, weights=weights)
            for name in ("policy", "average_plan")
        )
        fit, gap = ratio_of_means(own, usual), ratio_of_means(ours, np.full_like(ours, own.mean()))
    if fit and fit.mean > MAX_TRAINING_ERROR:
        text = f"Even on episodes that it trained on, it errs {fit.describe('.0%')} as much as the average plan."
        return [Finding("undertrained", text, fit, "Train for longer."), *blind]
    # Good policies also fit their own episodes far better than others, so a gap alone is no fault.
    if gap and gap.mean > MAX_GAP and (blind or ours.mean() > min(still.mean(), MAX_ERROR * average.mean())):
        text = f"On held-out episodes it errs {gap.describe('.1f')} times as much as on its own"
        text += ", and more than holding still would." if ours.mean() > still.mean() else "."
        return [Finding("few_demonstrations", text, gap, "Record more demonstrations, or vary them less."), *blind]
    if (error := ratio_of_means(ours, average)) and error.mean > MAX_ERROR:
        text = f"It errs {error.describe('.0%')} as much as always following the average plan would."
        return [Finding("inaccurate", text, error, "Train for longer, with more episodes like these."), *blind]
    return blind


def _blindness(evidence: Evidence, episodes: np.ndarray, weights: np.ndarray) -> Iterator[Finding]:
    """Over the whole plan, in the phase where the scene helps most: later, the joints tell where the arm is going."""
    if not evidence.scene:
        return
    keys, swapped = evidence.scene
    pair = swapped.of(episodes), evidence.errors["policy"].of(episodes)
    gains = [ratio_of_means(*(each.by_episode(None, phase, weights) for each in pair)) for phase in range(len(PHASES))]
    if (gain := max(filter(None, gains), key=lambda each: each.mean, default=None)) and gain.mean < MIN_SCENE_GAIN:
        text = f"It does little or no better with {listed(keys)} than from its joints alone: "
        text += f"given another episode's, it errs only {gain.describe('.2f')} times as much."
        remedy = "Mend any other finding first. Then check that each episode has its own video or poses."
        yield Finding("blind", text, gain, remedy)
