"""The library's logger and progress bars, which show in the terminal until the caller configures `logging`."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LOG_LINES = 30
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HEADING = {"style": "bold"}  # as a message's `extra`

# Markup is off because key names and paths such as state[:2] are text.
# A notebook says that it is a terminal, for colour's sake, but cannot redraw a line.
console = Console(
    markup=False,
    emoji=False,
    highlight=False,
    soft_wrap=True,
    force_jupyter=False,
    force_terminal=False if Console().is_jupyter else None,
)
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(bar_width=24),
    TaskProgressColumn(),
    TimeRemainingColumn(),
    TextColumn("{task.fields[note]}", markup=False),
    console=console,
    transient=True,
    refresh_per_second=2,
)


def escape_controls(text: str) -> str:
    """Spell control characters out, since a dataset's key names and text must not command the terminal."""
    return CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if log.propagate and logging.root.handlers:  # the caller's handlers show it
            return
        if record.module == "alerts":  # an agent's, which go where they would on a robot with only the client
            sys.stderr.write(f"{record.getMessage()}\n")
        elif record.levelno >= logging.ERROR:
            sys.stderr.write(f"Error: {record.getMessage()}\n")
        elif record.levelno >= logging.WARNING:
            console.print(f"Warning: {record.getMessage()}", style="yellow")
        else:
            console.print(record.getMessage(), style=getattr(record, "style", None))


def _escape_or_drop(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_controls(record.getMessage()), ()
    return not console.quiet


log = logging.getLogger("diffpolicy")
log.addFilter(_escape_or_drop)
log.setLevel(log.level or logging.INFO)  # this module is imported late, so the caller may have been here first
if not log.handlers:
    log.addHandler(_ConsoleHandler())


@contextmanager
def silenced(silent: bool = True) -> Iterator[None]:
    before, console.quiet = console.quiet, silent
    try:
        yield
    finally:
        console.quiet = before


@contextmanager
def progress(title: str, total: float | None, done: float = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount=1, note="")`. A terminal gets a bar; a log file, an occasional line."""
    task = _bars.add_task(title, total=total, completed=round(done), note="")
    started = last_line = time.monotonic()
    advanced = 0.0

    def advance(amount: float = 1, note: str = "") -> None:
        nonlocal last_line, advanced
        advanced += amount
        _bars.update(task, advance=amount, note=note)
        now = time.monotonic()
        if not console.is_terminal and total and advanced and now - last_line > SECONDS_BETWEEN_LOG_LINES:
            last_line = now
            left = timedelta(seconds=round((total - done - advanced) * (now - started) / advanced))
            log.info(f"{title} {(done + advanced) / total:4.0%}  {left} left  {note}".rstrip())

    if console.is_terminal and log.isEnabledFor(logging.INFO):
        _bars.start()
    try:
        yield advance
    finally:
        _bars.remove_task(task)
        if _bars.live.is_started and not _bars.tasks:
            _bars.stop()
