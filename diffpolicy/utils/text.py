"""Formats numbers, lists and untrusted text for messages."""

import re
from collections.abc import Sequence

MAX_LISTED = 6
COLUMNS = re.compile(r"(?P<key>.+)\[(?:(?::|\.\.\.), ?)?(?P<start>-?\d+)?:(?P<stop>-?\d+)?\]")


def split_columns(text: str) -> tuple[str, slice]:
    """`state[:2]` -> the key and its columns. A bare key has all of them."""
    if match := COLUMNS.fullmatch(text):
        return match["key"], slice(*(end and int(end) for end in match.group("start", "stop")))
    return text, slice(None)


def printable(text: str) -> str:
    """With control and direction characters spelt out, so that they cannot steer a terminal or reorder a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def listed(names: Sequence[object]) -> str:
    rest = len(names) - MAX_LISTED
    return ", ".join(map(str, names[:MAX_LISTED])) + (f" and {rest:,} more" if rest > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def episodes_named(labels: Sequence[object]) -> str:
    return f"episode {labels[0]}" if len(labels) == 1 else f"episodes {listed(labels)}"
