"""The faults that recorded episodes can show. `scripts/validate_verdict.py` tests the thresholds against rollouts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from diffpolicy.evaluation.offline.chunks import PHASES, Errors
from diffpolicy.evaluation.offline.probes import Pair, Scene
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
    scene: Scene | None
    grippers: dict[int, tuple[Pair, Pair, Pair]]
    starts: np.ndarray


def findings(evidence: Evidence, episodes: np.ndarray, trained: np.ndarray) -> list[Finding]:
    """From the scored `episodes` and the `trained` ones that these masks select."""
    found, weights = [], 1 / np.where(evidence.spreads > 0, evidence.spreads, np.inf)

    def ratio(pair: Pair) -> Estimate | None:
        return ratio_of_means(pair[0][episodes], pair[1][episodes])

    for column, (travel, *ends) in evidence.grippers.items():
        name, depth = evidence.labels[column], min(filter(None, map(ratio, ends)), key=_mean, default=None)
        if depth and depth.mean < MIN_GRIPPER_DEPTH:
            text = f"{name} goes only {depth.describe('.0%')} of the demonstrated way."
            remedy = f"Check robot.{column}.low and robot.{column}.high, and that all episodes grip alike."
            found.append(Finding("shallow_gripper", text, depth, remedy))
        elif (speed := ratio(travel)) and speed.mean < MIN_GRIPPER_TRAVEL:
            text = f"{name} is late: it makes {speed.describe('.0%')} of a demonstrated move in time."
            remedy = f"Check robot.{column}.max_step and robot.{column}.kind=gripper, or train for longer."
            found.append(Finding("late_gripper", text, speed, remedy))
        else:
            continue
        weights[column] = 0  # or its errors would be blamed on the training too
    stalls = [ours < MIN_START * theirs for ours, theirs in evidence.starts[episodes] if theirs > 0]
    if stalls and (start := success_rate(stalls)).mean >= MAX_STALLS:
        text = f"It stays near its starting pose in {start.describe('.0%')} of the episodes."
        remedy = "Train with data.trim_idle=true, or run it with process.noise_scale=1."
        found.append(Finding("stalls", text, start, remedy))
    return [*_learning_faults(evidence, episodes, trained, weights), *found] if weights.any() else found


def _learning_faults(
    evidence: Evidence, episodes: np.ndarray, trained: np.ndarray, weights: np.ndarray
) -> Iterator[Finding]:
    """A policy that is undertrained, or has memorised its data, also seems blind. Causes come before symptoms."""
    ours, still, average = (
        evidence.errors[name].of(episodes).by_episode(evidence.steps, weights=weights)
        for name in ("policy", "hold_still", "average_plan")
    )
    blind, fit, gap = _blindness(evidence, episodes, weights), None, None
    if trained.any():
        own, usual = (
            evidence.training_errors[name].of(trained).by_episode(evidence.steps, weights=weights)
            for name in ("policy", "average_plan")
        )
        fit, gap = ratio_of_means(own, usual), ratio_of_means(ours, np.full_like(ours, own.mean()))
    if fit and fit.mean > MAX_TRAINING_ERROR:
        text = f"Even on episodes that it trained on, it errs {fit.describe('.0%')} as much as the average plan."
        yield Finding("undertrained", text, fit, "Train for longer.")
    # Good policies also fit their own episodes far better than others, so a gap alone is no fault.
    elif gap and gap.mean > MAX_GAP and (blind or ours.mean() > min(still.mean(), MAX_ERROR * average.mean())):
        text = f"On held-out episodes it errs {gap.describe('.1f')} times as much as on its own"
        text += ", and more than holding still would." if ours.mean() > still.mean() else "."
        yield Finding("few_demonstrations", text, gap, "Record more demonstrations, or vary them less.")
    elif (error := ratio_of_means(ours, average)) and error.mean > MAX_ERROR:
        text = f"It errs {error.describe('.0%')} as much as always following the average plan would."
        yield Finding("inaccurate", text, error, "Train for longer, with more episodes like these.")
    if blind:
        yield blind


def _blindness(evidence: Evidence, episodes: np.ndarray, weights: np.ndarray) -> Finding | None:
    """Over the whole plan, whose later steps depend most on the scene, and in the phase where that helps most.

    Once the arm is on its way, the joints tell where it is going.
    """
    if not evidence.scene:
        return None
    pair = evidence.scene.errors.of(episodes), evidence.errors["policy"].of(episodes)
    gains = [ratio_of_means(*(each.by_episode(None, phase, weights) for each in pair)) for phase in range(len(PHASES))]
    if not (gain := max(filter(None, gains), key=_mean, default=None)) or gain.mean >= MIN_SCENE_GAIN:
        return None
    text = (
        f"It does little or no better with {listed(evidence.scene.keys)} than from its joints alone: with another "
        f"episode's scene, it errs at most {gain.describe('.2f')} times as much."
    )
    remedy = "Mend any other finding first. Then check that each episode has its own video or poses, showing the task."
    return Finding("blind", text, gain, remedy)


def _mean(estimate: Estimate) -> float:
    return estimate.mean
