"""The episodes and the actions as rows of text, for the terminal and the page alike."""

from collections.abc import Sequence
from typing import NamedTuple

from diffpolicy.data.profile import Profile
from diffpolicy.inspection.episodes import EpisodeRow
from diffpolicy.robot.detection import MIN_CORRELATION
from diffpolicy.utils.text import counted

TOPIC_HEADINGS = ("Topic", "Type", "Messages", "Hz", "Proposed as")
KEY_HEADINGS = ("Key", "Kind", "Shape", "Type", "Range", "Used in training")
EPISODE_HEADINGS = ("Episode", "Frames", "Idle", "Roughness", "Unusual", "Faults")
EPISODE_LEGEND = "Roughness and unusual are multiples of the median episode's."
ACTION_HEADINGS = ("Action", "Kind", "Drives", "Lag", "Gain", "Correlation")
MAX_ACTION_ROWS = 64


class ActionRow(NamedTuple):
    """One column of the action. A pair that only its names suggest has no lag and no gain."""

    name: str
    kind: str
    state: str | None = None
    lag: int | None = None
    gain: float | None = None
    correlation: float | None = None


def episode_cells(row: EpisodeRow) -> tuple[str, ...]:
    measures = _cell(row.idle, ".0%"), _cell(row.roughness, ".1f"), _cell(row.unusual, ".1f")
    return row.label, f"{row.frames:,}", *measures, "excluded: " * row.excluded + ", ".join(row.faults)


def action_rows(profile: Profile) -> list[ActionRow]:
    rows = []
    for number, column in enumerate(profile.robot.columns):
        row = ActionRow(column.name, column.kind)
        if column.state is not None:
            row = row._replace(
                state=profile.state_names[profile.driven()[number]], correlation=round(column.correlation, 2)
            )
        if column.correlation > MIN_CORRELATION:
            row = row._replace(lag=column.lag, gain=float(f"{column.gain:.3g}"))
        rows.append(row)
    return rows


def action_cells(rows: Sequence[ActionRow]) -> tuple[list[tuple[str, ...]], str]:
    """The columns that vary, and a note on the table."""
    varying = [row for row in rows if row.kind != "constant"]
    cells: list[tuple[str, ...]] = [
        (name, kind, _cell(state), _cell(lag), _cell(gain, "#.3g").rstrip("."), _cell(correlation, ".2f"))
        for name, kind, state, lag, gain, correlation in varying[:MAX_ACTION_ROWS]
    ]
    hidden = hidden_columns(constant=len(rows) - len(varying), further=len(varying) - len(cells))
    return cells, "Lag is the frames until the state shows an action." + f" Not shown: {hidden}." * bool(hidden)


def hidden_columns(**counts: int) -> str:
    return " and ".join(counted(count, f"{why} column") for why, count in counts.items() if count)


def _cell(value: object, style: str = "") -> str:
    return "-" if value is None else format(value, style)
