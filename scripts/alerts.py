"""Measure the alerts on a recording, and print a Markdown table. They do not depend on weights, so nothing is trained.

python scripts/alerts.py data.path=PATH [any other settings of train.py]

Each fifth of the episodes is held out in turn. Those are replayed as they are, and with each fault from a random step
on. Frames are replayed at the policy's size, from the frame cache.
"""

import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import torch

from diffpolicy.cli.output import say
from diffpolicy.config.compose import Overrides
from diffpolicy.data.dataset import open_dataset
from diffpolicy.data.profile import DEFAULT_FPS
from diffpolicy.policy import Policy
from diffpolicy.policy.calibration import calibrate, read_frames
from diffpolicy.policy.datasets import spec_for, windows_for
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.recipe import resolve
from diffpolicy.training.run_config import new_config
from diffpolicy_client.alerts import Monitor

FOLDS, TRIALS, TIMED_PLANS = 5, 2, 20
DEGREES = 57.3
Observation = dict[str, np.ndarray]
Fault = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A key's value now and at the fault's start -> what the policy is given."""

RANDOM = np.random.default_rng(0)
VECTOR_FAULTS: dict[tuple[str, str], Fault] = {
    ("State times 57.3", "units"): lambda now, first: now * DEGREES,
    ("State over 57.3", "units"): lambda now, first: now / DEGREES,
    ("Stalled", "stalled"): lambda now, first: first,
}
CAMERA_FAULTS: dict[tuple[str, str], Fault] = {
    ("Black, with noise", "blank"): lambda now, first: RANDOM.integers(8, size=now.shape, dtype=np.uint8),
    ("Frozen", "frozen"): lambda now, first: first,
    ("Red and blue swapped", "scene"): lambda now, first: now[..., ::-1],
}


def shifted(percent: int, now: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Sideways, with the edge mirrored into the gap."""
    return now[:, np.abs(np.arange(now.shape[1]) - round(now.shape[1] * percent / 100))]


def dithering(span: np.ndarray, now: np.ndarray, first: np.ndarray) -> np.ndarray:
    return first + RANDOM.uniform(-0.005, 0.005, first.shape) * span.reshape(first.shape)


def faulty(spec: PolicySpec, steps: list[Observation]) -> Iterator[tuple[str, str, list[Observation]]]:
    """Each fault's name, the kind of alert that it must raise, and `steps` with it."""
    for key in (*spec.columns, *spec.frame_sizes):
        faults = CAMERA_FAULTS | {(f"Moved by {n}%", "scene"): partial(shifted, n) for n in (2, 5, 10, 20)}
        if columns := spec.columns.get(key):
            span = np.subtract(columns.high, columns.low)
            faults = VECTOR_FAULTS | {("Stalled, with 0.5% of dither", "stalled"): partial(dithering, span)}
        for (name, kind), fault in faults.items():
            yield name, kind, [step | {key: fault(step[key], steps[0][key])} for step in steps]
    for one, other in combinations(spec.frame_sizes, 2):
        yield "Cameras swapped", "scene", [step | {one: step[other], other: step[one]} for step in steps]


def folds(settings: list[str]) -> Iterator[tuple[Policy, list[Observation]]]:
    """Each episode, with a policy that was calibrated without it."""
    config = new_config(Overrides.parse(["task=auto", "data.val_fraction=0", *settings]))
    dataset = open_dataset(config.data, str(config.data.path))
    config = resolve(config, dataset, torch.device("cpu"))
    for fold in range(FOLDS):
        held_out = dataset.training[fold::FOLDS]
        rest = replace(dataset, training=[episode for episode in dataset.training if episode not in held_out])
        policy = Policy(spec_for(config, rest)).eval()
        windows, started = windows_for(policy, rest, rest.training, config.data.cache_dir).load(), time.process_time()
        policy.remember(**calibrate(policy.spec, windows))
        say(f"Calibrated in {time.process_time() - started:.1f} CPU-seconds")
        windows, spec = windows_for(policy, rest, held_out, config.data.cache_dir), policy.spec
        for frames in windows.episode_frames():
            arrays = {key: read_frames(spec, windows, key, frames) for key in (*spec.columns, *spec.frame_sizes)}
            yield policy, [{key: values[n].copy() for key, values in arrays.items()} for n in range(len(frames))]


def cost(policy: Policy) -> float:
    """The share that checking adds to an `act` that plans, with frames as large as they were recorded."""
    observation = {key: modality.example(RANDOM, ()) for key, modality in policy.spec.modalities.items()}
    agent, monitor, seconds = policy.agent(), Monitor(policy.spec.metadata), np.zeros((TIMED_PLANS, 2))
    calls: list[Callable[[Observation], object]] = [agent.act, monitor.check]
    for row in seconds:
        agent.reset()
        for column, call in enumerate(calls):
            started = time.process_time()
            call(observation)
            row[column] = time.process_time() - started
    act, check = np.median(seconds, axis=0)
    say(f"An act that plans takes {1e3 * act:.1f} ms, of which checking takes {1e3 * check:.2f} ms")
    return check / (act - check)


def main() -> None:
    outcomes: dict[str, list[bool]] = defaultdict(list)
    for policy, episode in folds(sys.argv[1:]):
        monitor, second = Monitor(policy.spec.metadata), round(policy.fps or DEFAULT_FPS)
        alerts = {alert[:2] for step in episode for alert in monitor.check(step)}
        outcomes["Sound episodes with any alert"].append(bool(alerts))
        if alerts:
            say(f"An episode of {len(episode)} steps, as it was recorded, raises {sorted(alerts)}")
            continue
        for start in RANDOM.integers(max(1, len(episode) - second), size=TRIALS):
            for name, kind, steps in faulty(policy.spec, episode[start : start + second]):
                monitor.reset()
                outcomes[name].append(any(alert.kind == kind for step in steps for alert in monitor.check(step)))
    logging.disable()
    added = cost(policy)
    print("| Fault | Alerts within a second |\n| --- | --- |")
    for name, caught in outcomes.items():
        print(f"| {name} | {sum(caught)} of {len(caught)} |")
    print(f"| Added to an act that plans | {added:.1%} |")


if __name__ == "__main__":
    main()
