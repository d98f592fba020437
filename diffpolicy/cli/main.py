"""Dispatches to a command, and turns a user's mistake into a few lines with no traceback."""

import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from diffpolicy.cli.help import COMMAND_HELP, COMMANDS, OVERVIEW
from diffpolicy.utils.errors import UserError, require, suggest
from diffpolicy.utils.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    logging.getLogger("diffpolicy").propagate = False  # some simulators give the root logger a handler
    try:
        if command in ("--help", "-h"):
            print(OVERVIEW)
        elif command in COMMAND_HELP and {"--help", "-h"} & set(rest):
            print(COMMAND_HELP[command])
        else:
            require(command in COMMANDS, f"There is no command '{command}'. {suggest(command, COMMANDS)}")
            module = import_module(f"diffpolicy.cli.{COMMANDS[command][0]}")  # late, so that help waits for no import
            getattr(module, f"run_{command}")(rest)
    except UserError as error:
        print(f"Error: {_printable(error)}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Error: {_printable(error)}\nCheck the path, its permissions and the free disk space.", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        return 128 + getattr(interrupt, "signal_number", 2)
    return 0


def _printable(error: Exception) -> str:
    """Messages quote names from users' files, whose control characters must not reach the terminal."""
    return "\n".join(map(printable, str(error).split("\n")))
