"""The rate at which a dataset was really recorded, which is the rate that its policy must run at."""

import re
from collections.abc import Mapping
from statistics import median_low

import numpy as np

from diffpolicy.data.problems import Cause, Problem, attempt
from diffpolicy.data.source import EpisodeSource, rates_differ
from diffpolicy.utils.text import episodes_named, listed

TIMESTAMP = re.compile(r"(obs(ervations?)?[./])?timestamps?(_[mnu]?s)?", re.IGNORECASE)
AVERAGED_STEPS = 10
MIN_RATE, MAX_RATE = 2, 2000  # outside these, a key counts frames or is not in seconds
FAR_OFF = 1.25  # times the dataset's rate, either way


def clock_rate(times: np.ndarray, steps: int = AVERAGED_STEPS) -> float | None:
    """From the median time that several steps take, which jitter and a few dropped frames hardly change."""
    steps = min(steps, max(1, len(times) // 4))
    seconds = float(np.median(times[steps:] - times[:-steps])) if len(times) > 1 else 0
    return steps / seconds if 0 < seconds < np.inf else None


def follow_timestamps(source: EpisodeSource) -> None:
    keys = [key for key, info in source.keys.items() if TIMESTAMP.fullmatch(key) and info.is_numeric]
    if not (key := next((key for key in keys if source.keys[key].shape in ((), (1,))), None)):
        return
    rates = {}
    for episode, length in enumerate(source.episode_lengths):
        times = attempt(source.read, key, episode, 0, length)
        if isinstance(times, np.ndarray) and (rate := clock_rate(times.ravel().astype(float))):
            # Only a stated rate tells milliseconds from a counter.
            in_units = [rate * unit for unit in (1e3, 1e6, 1e9) if source.fps and 0.5 < rate * unit / source.fps < 2]
            rates[episode] = in_units[0] if in_units else rate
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
            f"The clock of {episodes_named([source.label(episode) for episode in odd])} runs at {shown} Hz, against "
            f"the dataset's {source.fps:g} fps, so the motion there has another speed."
        )
        far = [episode for episode, rate in odd.items() if max(rate / usual, usual / rate) > FAR_OFF]
        source.spoilt = {**source.spoilt, "": dict.fromkeys(far, "recorded at another rate")}
    # In place if it is a list, since a zarr adds to its own later.
    source.problems += tuple(Problem(message, Cause.METADATA) for message in found)  # type: ignore[operator]
