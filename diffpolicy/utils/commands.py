"""Commands for the user to paste into a shell."""

import sys
from pathlib import Path
from shlex import quote
from shutil import which


def command_line(command: str, **settings: object) -> str:
    """A command to paste into the user's shell, whether or not our environment is activated there."""
    script = Path(sys.argv[0]).with_name(f"{command}.py")
    if Path(sys.argv[0]).suffix == ".py" and script.exists():
        program = [_short(Path(sys.executable)), script]
    else:
        installed = Path(sys.executable).with_name("diffpolicy")
        is_elsewhere = installed.exists() and not which("diffpolicy")
        program = [_short(installed) if is_elsewhere else Path("diffpolicy"), Path(command)]
    return " ".join([*(quote(str(part)) for part in program), *(f"{k}={quote(str(v))}" for k, v in settings.items())])


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
