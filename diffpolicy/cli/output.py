"""Prints the commands' results. The library only logs."""

from diffpolicy.utils.console import console, escape_controls


def say(message: str = "", style: str | None = None) -> None:
    console.print(escape_controls(message), style=style)
