"""Prints the commands' results. The library only logs."""

from collections.abc import Container, Sequence
from itertools import zip_longest

from rich.cells import cell_len

from diffpolicy.utils.console import console, escape_controls
from diffpolicy.utils.text import printable


def say(message: str = "", style: str | None = None) -> None:
    console.print(escape_controls(message), style=style)


def say_table(table: Sequence[Sequence[str]], styles: Sequence[str] = (), numbers: Container[int] = ()) -> None:
    """Headings first. The columns in `numbers` align to the right. No line is cut short, so a key can be copied."""
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    say()
    for row, style in zip_longest(cells, ("bold", *styles)):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        line = "  ".join(gaps[n] + cell if n in numbers else cell + gaps[n] for n, cell in enumerate(row))
        say(line.rstrip(), style=style)
