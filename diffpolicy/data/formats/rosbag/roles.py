"""What each topic is for, going by its name and type, and the columns and rate that all bags are brought to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from statistics import median

from diffpolicy.config.settings import DataSettings
from diffpolicy.data.formats.rosbag.bags import Bag
from diffpolicy.data.formats.rosbag.messages import kind_of
from diffpolicy.data.io.episode_files import natural_order
from diffpolicy.data.outcomes import SUCCESS
from diffpolicy.utils.errors import require, suggest
from diffpolicy.utils.text import split_columns


def _words(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[/_])({words})s?\d*($|[/_])", re.IGNORECASE)


COMMAND = _words("command|commanded|cmd|action|target|desired|setpoint|joint_trajectory")
LEADER = _words("leader|master|teleop|gello")
FEEDBACK = re.compile(r"/_action/|(state|status|feedback|result|event|info)$")
MARKER = _words("episode|marker|recording")
NO_MARKER = _words("time|duration|length|step|frame|reward|return|progress|aruco|tag|visible|detected")
BEGINS = re.compile(r"(?<![a-z])(start|begin)", re.IGNORECASE)
ENDS = re.compile(
    r"(?<![a-z])(stop|end|finish|done|complete|sav|paus|wait|idle|reset|(un)?succe|fail|abort|discard|cancel)",
    re.IGNORECASE,
)
INSTRUCTION = _words("task|instruction|language|prompt")
COMPRESSED = re.compile(r"/compressed(Depth)?$")
MAX_RATE, USUAL_RATE = 60, 50  # of a control loop; a faster topic is a servo's
MIN_STEADY_RATE = 2


class Roles:
    """Each list holds keys. The settings override the proposal."""

    def __init__(self, bags: Sequence[Bag], data: DataSettings) -> None:
        topics = {key: topic.channel for bag in bags for key, topic in bag.topic_of.items()}
        self.kinds = {key: kind_of(topics[key]) for key in sorted(topics, key=natural_order)}
        self.columns = _with_joints({key: _column_order(bags, key) for key in self.kinds}, data.joints or ())

        signs = [key for key, kind in self.kinds.items() if kind in ("scalar", "text", "event")]
        texts = [key for key in signs if self.kinds[key] == "text" and not FEEDBACK.search(key)]
        self.instructions = [key for key in texts if INSTRUCTION.search(key)]
        self.outcomes = [key for key in signs if self.kinds[key] == "scalar" and SUCCESS.fullmatch(key.split("/")[-1])]
        markers = [key for key in signs if MARKER.search(key) and key not in self.instructions + self.outcomes]
        markers = [key for key in markers if not NO_MARKER.search(key)]
        edges = [key for key in markers if BEGINS.search(name := key.split("/")[-1]) or ENDS.search(name)]
        others = [key for key in markers if key not in edges]
        self.markers = edges if any(map(BEGINS.search, edges)) else others[:1] + edges
        numeric = [key for key, kind in self.kinds.items() if kind not in ("text", "event")]
        self.signals = [key for key in numeric if key not in markers + self.outcomes]

        # A topic's positions stand for it. Its velocities do only if it has none.
        main = sorted({topics[key].topic: key for key in reversed(self.signals)}.values(), key=natural_order)
        vectors = [key for key in main if self.kinds[key] != "camera"]
        commands = [key for key in vectors if COMMAND.search(key) or self.kinds[key] == "trajectory"]
        leaders = [key for key in vectors if LEADER.search(key) and key not in commands]
        twins = [key for key in main if (raw := COMPRESSED.sub("", key)) != key and raw in main]
        self.skipped = dict.fromkeys(commands + leaders, "a command, by its name or type")
        self.skipped |= dict.fromkeys(twins, "the same camera, compressed")

        proposed = commands + [key for key in leaders if not self._is_passed_on(key, commands)]
        self.actions = [] if data.action_from else self._named(data.action_keys or (), data.aliases) or proposed
        usual = [key for key in main if key not in self.skipped and key not in self.actions]
        self.observed = self._named([*(data.obs_keys or usual), *(data.action_from or ())], data.aliases) or usual
        # Velocities and efforts would triple what is held, so they are keys only when asked for.
        self.signals = [key for key in self.signals if key in (*main, *self.actions, *self.observed)]

    def _is_passed_on(self, leader: str, commands: Sequence[str]) -> bool:
        """Whether what was sent to its follower is recorded too. A base's twist is no command for an arm's joints."""
        alike = [key for key in commands if (self.kinds[key] == "geometry") == (self.kinds[leader] == "geometry")]
        return sum(len(self.columns[key]) for key in alike) >= len(self.columns[leader])

    def _named(self, names: Iterable[str], aliases: Mapping[str, str]) -> list[str]:
        parts = [split_columns(part.strip())[0] for name in names for part in aliases.get(name, name).split("+")]
        endings = tuple(f"/{part}" for part in parts if part not in self.signals)  # a short name, as for any dataset
        return [key for key in self.signals if key in parts or key.endswith(endings)]

    def rate(self, bags: Sequence[Bag]) -> float | None:
        """That of the commands, unless no observation is as fast. A servo's gives way to the cameras'."""
        measured = defaultdict(list)
        for bag in bags:
            for key, signal in bag.signals(self.actions + self.observed).items():
                measured[key].append(signal.rate)
        rates = {key: rate for key, own in measured.items() if (rate := median(own)) >= MIN_STEADY_RATE}
        widest = sorted((key for key in self.actions if key in rates), key=lambda key: -len(self.columns[key]))[:1]
        fastest = sorted((key for key in self.observed if key in rates), key=lambda key: -rates[key])
        if not (widest or fastest):
            return None
        rate = min(rates[key] for key in widest + fastest[:1])
        if rate > 1.02 * MAX_RATE:
            cameras = [rates[key] for key in fastest if self.kinds[key] == "camera" and 10 <= rates[key] < rate]
            rate = min(cameras[0], MAX_RATE) if cameras else USUAL_RATE
        return float(round(rate)) if abs(round(rate) - rate) < 0.02 * rate else round(rate, 1)


def is_command(topic: str) -> bool:
    return bool(COMMAND.search(topic) and not FEEDBACK.search(topic))


def _with_joints(columns: Mapping[str, list[str]], joints: Sequence[str]) -> dict[str, list[str]]:
    """Each key that has any of these joints keeps only them, in this order."""
    known = {name for names in columns.values() for name in names}
    for joint in joints:
        require(joint in known, f"data.joints names '{joint}', which the bags lack. {suggest(joint, known)}")
    return {key: [each for each in dict.fromkeys(joints) if each in names] or names for key, names in columns.items()}


def _column_order(bags: Sequence[Bag], key: str) -> list[str]:
    """The columns that most bags have, in the messages' order if they all agree on one, and else by name."""
    having = [list(bag.streams[key].values()) for bag in bags if key in bag.streams]
    counts = Counter(name for streams in having for name in {name for stream in streams for name in stream.names})
    orders = sorted({tuple(s.names) for own in having for s in own}, key=lambda names: (-len(names), names))
    agree = len(orders) == len(set(map(frozenset, orders))) and not any(s.is_shuffled for own in having for s in own)
    names = list(dict.fromkeys(chain(*orders))) if agree else sorted(counts, key=natural_order)
    return [name for name in names if 2 * counts[name] > len(having)] or names
