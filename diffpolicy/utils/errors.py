"""Mistakes that the user can fix, as opposed to bugs of ours."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any

OUT_OF_MEMORY = r"allocate memory|out of memory|bad_alloc|ALLOC(ATION)?_FAILED|Invalid buffer size"  # CPU, CUDA and MPS


class UserError(ValueError):
    """A bad setting, path or file. The message names the cause and the fix; commands show no traceback."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or else all of them."""
    choices = sorted(choices)
    nearest = get_close_matches(name, choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices) or 'nothing'}."


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def gist(error: Exception) -> str:
    """Its first sentence, less the C++ source file."""
    return re.split(r"\.( |$)|\n", re.sub(r"^\[.*?\] ", "", str(error)))[0][:300]


@contextmanager
def as_user_errors() -> Iterator[None]:
    """For calls into the robot-side client, which cannot import `UserError` and raises its base class."""
    try:
        yield
    except ValueError as error:
        raise UserError(str(error)) from error


@contextmanager
def file_errors_as_user_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{error}\nCheck the path, its permissions and the free disk space.") from error


@contextmanager
def memory_errors_as_user_errors(fix: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # torch's error for the CPU has no class of its own
        if not (isinstance(error, MemoryError) or re.search(OUT_OF_MEMORY, str(error))):
            raise
        where = " on the GPU" * bool(re.search(r"CU(DA|DNN|BLAS)|HIP|MPS|Invalid buffer", str(error)))
        raise UserError(f"There is not enough memory{where}. {fix}") from error


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install the extra that brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        fix = f"In diffpolicy's folder, run: pip install '.[{extra}]'"
        raise UserError(f"This needs {module}, which does not import ({error}). {fix}") from error
