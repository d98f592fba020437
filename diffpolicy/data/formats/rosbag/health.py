"""What went wrong in recording: gaps, dropped messages, late topics and clocks that disagree."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from diffpolicy.data.formats.rosbag.bags import Bag
from diffpolicy.data.formats.rosbag.signals import Signal
from diffpolicy.data.formats.rosbag.timeline import MAX_GAP, MAX_GAP_PERIODS, Timeline
from diffpolicy.data.problems import Cause, Conflict, Problem
from diffpolicy.utils.text import counted, listed

MAX_SKEW, MAX_LATENESS = 0.1, 1.0  # seconds
MAX_LOST_SHARE = 0.25  # of a bag, for lack of one topic
LATE = 1.75  # times the usual interval

FINDINGS = {
    "gap": "'{key}' falls silent in {bags}, for up to {most:.3g} s. Each gap ends an episode.",
    "dropped": "'{key}' dropped about {total:.0f} of its messages in {bags}. The one before each stands in for it.",
    "skew": "The stamps of '{key}' are up to {most:.3g} s off the recorder's clock in {bags}. Its messages are "
    "placed by when they arrived, so run the policy with the same delay.",
    "late": "'{key}' starts late or stops early in {bags}, by up to {most:.3g} s. That time is left out.",
    "lacking": "'{key}' is missing for up to {most:.3g} s at the start or end of {bags}, and that time is left "
    "out. Publish it throughout, or leave it out of data.obs_keys.",
    "unsent": "'{key}' is first sent up to {most:.3g} s into {bags}, and all before that would be left out. "
    "Publish it from the start, or leave it out of data.action_keys.",
    "undecoded": "{total:.0f} messages of '{key}' do not decode in {bags}, and are left out.",
}


class Health:
    """Gathers the bags' findings into one problem for each topic and kind."""

    def __init__(self, fps: float) -> None:
        self._fps, self._bags = fps, 0
        self._found: dict[tuple[str, str], list[tuple[str, float]]] = defaultdict(list)
        self._damaged: list[Problem] = []

    def check(self, bag: Bag, signals: Mapping[str, Signal], timeline: Timeline, has_marker: bool) -> None:
        self._bags += 1
        if bag.damage:
            self._damaged.append(Problem(f"{bag.damage} What comes before is used.", Cause.DAMAGED))
        amounts = [("undecoded", key, float(topic.undecoded)) for key, topic in bag.topics.items()]
        # Commands pause between marked episodes as a matter of course.
        gaps = [(key, span) for key, span in timeline.gaps() if not (has_marker and key in timeline.actions)]
        amounts += [("gap", key, stop - start) for key, (start, stop) in gaps]
        lead = signals[timeline.lead]
        too_long = max(MAX_LATENESS, MAX_LOST_SHARE * np.ptp(lead.arrivals))
        for key in timeline.actions + timeline.observed:
            signal, is_steady = signals[key], key in timeline.steady
            late = signal.start - lead.start
            if key in timeline.actions and late > too_long:
                amounts.append(("unsent", key, late * (timeline.lead in timeline.actions)))
            elif key not in timeline.actions or timeline.lead in timeline.actions:
                late = max(late, (lead.beats[-1] - signal.beats[-1]) * is_steady)
                is_lacking = late > too_long and key not in timeline.actions
                amounts.append(("lacking" if is_lacking else "late", key, late * (late > MAX_LATENESS)))
            amounts.append(("skew", key, abs(signal.skew) * (abs(signal.skew) > MAX_SKEW)))
            amounts.append(("dropped", key, self._dropped(signal) if is_steady else 0))
        for kind, key, amount in amounts:
            if amount:
                self._found[kind, key].append((bag.name, amount))

    def problems(self) -> Iterator[Problem]:
        yield from self._damaged
        for (kind, key), found in self._found.items():
            names, amounts = list(dict.fromkeys(name for name, _ in found)), [amount for _, amount in found]
            bags = f"{counted(len(names), 'bag')} ({listed(names)})"
            stops = kind == "unsent" or (kind == "lacking" and 2 * len(names) > self._bags)
            message = FINDINGS[kind].format(key=key, bags=bags, most=max(amounts), total=sum(amounts))
            yield (Conflict if stops else Problem)(message)

    def _dropped(self, signal: Signal) -> int:
        """Those that a step would have used. Messages that are merely late are followed by early ones."""
        periods = np.diff(signal.beats) * signal.rate
        shortest, longest = LATE * max(1, signal.rate / self._fps), max(MAX_GAP * signal.rate, MAX_GAP_PERIODS)
        is_hole = (shortest < periods) & (periods < longest)
        holes, behind = np.flatnonzero(is_hole), np.append(0, np.cumsum(periods - 1))
        missing = np.round(periods[holes]).astype(int) - 1
        lasting = behind[np.minimum(holes + 1 + missing, len(periods))] - behind[np.maximum(holes - 1, 0)]
        return int(np.round(lasting).clip(0, missing).sum())
