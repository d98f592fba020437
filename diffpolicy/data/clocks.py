"""The rate at which a dataset was really recorded, which is the rate that its policy must run at."""

import re
from collections.abc import Mapping
from statistics import median_low

import numpy as np

from diffpolicy.data.problems import Cause, Conflict, Problem, attempt
from diffpolicy.data.source import EpisodeSource, named, rates_differ
from diffpolicy.utils.text import listed

TIMESTAMP = re.compile(
    r"(obs(ervations?)?[./])?(timestamps?|(?P<vague>times?|stamps?))(_(?P<unit>[mnu]?s))?", re.IGNORECASE
)
AVERAGED_STEPS = 10
MIN_RATE, MAX_RATE = 2, 2000  # outside these, a key counts frames or is not in seconds
FAR_OFF = 1.25  # times the dataset's rate, either way
SAME_LOOP = 1.1  # one loop's rate differs by up to this factor from day to day
UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}  # in a second


def clock_rate(times: np.ndarray, steps: int = AVERAGED_STEPS) -> float | None:
    """From the median time that several steps take, which jitter and a few dropped frames hardly change."""
    steps = min(steps, max(1, len(times) // 4))
    seconds = float(np.median(times[steps:] - times[:-steps])) if len(times) > 1 else 0
    return steps / seconds if 0 < seconds < np.inf else None


def rate_problem(first: float, second: float, message: str) -> Problem:
    return (Conflict if max(first / second, second / first) > SAME_LOOP else Problem)(message)


def follow_timestamps(source: EpisodeSource) -> None:
    keys = [key for key, info in source.keys.items() if info.is_numeric and info.shape in ((), (1,))]
    if not (names := sorted(filter(None, map(TIMESTAMP.fullmatch, keys)), key=lambda name: bool(name["vague"]))):
        return
    key, named_unit, rates = names[0][0], UNITS.get(str(names[0]["unit"]).lower()), {}
    for episode, length in enumerate(source.episode_lengths):
        times = attempt(source.read, key, episode, 0, length)
        if isinstance(times, np.ndarray) and (rate := clock_rate(times.ravel().astype(float))):
            # Its name, a date or a stated rate tells milliseconds from a counter, and a `time` from a phase.
            units = [named_unit] if named_unit else [u for u in UNITS.values() if 1e9 < times.flat[0] / u < 3e9]
            units += [unit for unit in UNITS.values() if source.fps and 0.5 < rate * unit / source.fps < 2]
            if units or not names[0]["vague"]:
                rates[episode] = rate * (units[0] if units else 1)
    set_rate(source, {episode: rate for episode, rate in rates.items() if MIN_RATE <= rate <= MAX_RATE})


def set_rate(source: EpisodeSource, rates: Mapping[int, float]) -> None:
    """Gives the source the median of its episodes' `rates`, unless it states about that, and reports the odd ones."""
    if not rates:
        return
    usual, found = float(f"{median_low(rates.values()):.4g}"), []
    if source.fps and rates_differ(usual, source.fps):
        found.append(
            f"The clock runs at {usual:.3g} Hz, and the files say {source.fps:g} fps. The clock's rate is used, "
            "unless data.fps gives another."
        )
    if found or not source.fps:
        source.fps = usual
    if odd := {episode: rate for episode, rate in rates.items() if rates_differ(rate, usual)}:
        shown = listed([f"{rate:g}" for rate in sorted({float(f"{rate:.3g}") for rate in odd.values()})])
        found.append(
            f"The clock of {named(source, odd)} runs at {shown} Hz, against "
            f"the dataset's {source.fps:g} fps, so the motion there has another speed."
        )
        far = [episode for episode, rate in odd.items() if max(rate / usual, usual / rate) > FAR_OFF]
        source.spoilt = {**source.spoilt, "": dict.fromkeys(far, "recorded at another rate")}
    # In place if it is a list, since a zarr adds to its own later.
    source.problems += tuple(Problem(message, Cause.METADATA) for message in found)  # type: ignore[operator]
