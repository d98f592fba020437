"""The report for the terminal. Lines are never cut short, so that a key can be copied whole."""

from textwrap import fill

from rich.cells import cell_len

from diffpolicy.inspection.report import Report, key_rows, overview
from diffpolicy.utils.console import console, say
from diffpolicy.utils.text import MAX_LISTED, counted, printable

MAX_TEXT_LENGTH = 200


def show(report: Report) -> None:
    scan, problems = report.scan, report.problems
    for name, fact in ({"Dataset": report.title} | overview(scan)).items():
        say(printable(f"{name:<10}{fact}"))

    say()
    rows = [("Key", "Kind", "Shape", "Type", "Range", "Used in training"), *key_rows(scan)]
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        say(line.rstrip(), style="bold" if row is cells[0] else "dim" if row[-1].startswith("no") else None)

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
