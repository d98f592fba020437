"""The report for the terminal. Lines are never cut short, so that a key can be copied whole."""

from collections.abc import Sequence
from textwrap import fill

from rich.cells import cell_len

from diffpolicy.cli.output import say
from diffpolicy.inspection import tables
from diffpolicy.inspection.episodes import shortlist
from diffpolicy.inspection.report import Report, key_rows, overview
from diffpolicy.utils.console import console
from diffpolicy.utils.text import MAX_LISTED, counted, printable

MAX_TEXT_LENGTH = 200


def show(report: Report) -> None:
    scan, problems = report.scan, report.problems
    for name, fact in ({"Dataset": report.title} | overview(report)).items():
        say(printable(f"{name:<10}{fact}"))

    if topics := scan.source.topics:
        cells = [
            (row.topic, row.type, f"{row.messages:,}", f"{row.rate:g}" if row.rate else "-", row.use) for row in topics
        ]
        _table(
            tables.TOPIC_HEADINGS, cells, ["dim" if row.use.startswith("no") else None for row in topics], range(2, 4)
        )
    keys = key_rows(scan)
    _table(tables.KEY_HEADINGS, keys, ["dim" if row.use.startswith("no") else None for row in keys])
    actions, note = tables.action_cells(report.actions)
    if actions:
        _table(tables.ACTION_HEADINGS, actions, [None] * len(actions), numbers=range(3, 6))
        say(note, style="dim")
    _episodes(report)

    for key, counts in scan.texts.items():
        say(f"\nTexts in {printable(key)}", style="bold")
        for text, count in counts.most_common(MAX_LISTED):
            shown = text[:MAX_TEXT_LENGTH] + "..." * (len(text) > MAX_TEXT_LENGTH)
            say(f"  {printable(shown)}  ({counted(count, 'episode')})")

    say(f"\n{counted(len(problems), 'problem') if problems else 'No problems found'}", style="bold")
    for problem in problems:
        line = "  - " + printable(problem.replace("\n", " "))
        if console.is_terminal:
            line = fill(line, console.width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
        say(line)

    for caption, command in report.commands.items():
        say(f"\n{caption}", style="bold")
        say(f"  {command}")


def _episodes(report: Report) -> None:
    rows, selection = shortlist(report.episodes)
    if selection:
        say(f"\n{selection} --json lists every episode.")
    if rows:
        styles = ["red" if row.excluded else "yellow" if row.prominence >= 1 else None for row in rows]
        _table(tables.EPISODE_HEADINGS, [tables.episode_cells(row) for row in rows], styles, numbers=range(1, 5))
        say(tables.EPISODE_LEGEND, style="dim")


def _table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], styles: Sequence[str | None], numbers: range = range(0)
) -> None:
    """The columns in `numbers` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    say()
    for row, style in zip(cells, ("bold", *styles), strict=True):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        line = "  ".join(gaps[n] + cell if n in numbers else cell + gaps[n] for n, cell in enumerate(row))
        say(line.rstrip(), style=style)
