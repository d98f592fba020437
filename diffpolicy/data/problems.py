"""What can be wrong with a dataset, as values that are collected, grouped by cause and reported."""

import errno
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import LFS_POINTER, starts_with

Result = TypeVar("Result")

MAX_EXAMPLES = 3

MISUSE = (TypeError, AttributeError, NameError, SystemError)
"""What a library raises when it is called wrongly, as after a change of its interface. Not their subclasses."""
OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Cause(Enum):
    MISSING = "a file or an episode is not there"
    LFS_POINTER = "a file is a Git LFS pointer"
    DAMAGED = "a file does not decode"
    UNREADABLE = "a file may be whole, but needs a permission or a codec"
    TOO_LARGE = "a size is past its limit"
    NOT_RECORDED = "an episode has no such key"
    LENGTH = "a key has another length than the actions"
    MISALIGNED = "a sensor was recorded throughout, but its frames cannot be paired with the actions"
    SHAPE = "a key has another shape or type than in most episodes"
    SHORT_VIDEO = "a video lacks frames"
    METADATA = "the metadata disagrees with the files"
    OTHER = "anything else, such as a plugin's plain string"


@dataclass(frozen=True)
class Problem:
    """`message` says what is wrong and how to fix it."""

    message: str
    cause: Cause = Cause.OTHER

    def __str__(self) -> str:
        return self.message


class Fault(Problem):
    """Casts doubt on the recording, as a short video does. A run that needs the key stops, and skips nothing."""


class Conflict(Problem):
    """Would teach the policy something wrong, as mixed units do. It stops a run, unless `data.screen` is off."""


class DataError(UserError):
    def __init__(self, message: str, cause: Cause = Cause.OTHER) -> None:
        super().__init__(message)
        self.cause = cause


class ReaderError(UserError):
    """A failure that is the reader's and not the file's. It stops the run, and no key or episode is left out for it."""


def as_problem(reason: Problem | UserError | str) -> Problem:
    return reason if isinstance(reason, Problem) else Problem(str(reason), getattr(reason, "cause", Cause.OTHER))


def attempt(function: Callable[..., Result], *arguments: Any) -> Result | Problem:
    """The result, or the problem that prevented it."""
    try:
        return function(*arguments)
    except ReaderError:
        raise
    except UserError as error:
        return as_problem(error)


def group_by_cause(reasons: Iterable[tuple[str, Problem | str]]) -> dict[tuple[str, ...], Problem]:
    """(episode label, reason) pairs -> one problem for the episodes of each cause.

    Where their messages differ, a few are quoted, each with the episode that it is about.
    """
    groups = defaultdict(list)
    for label, reason in reasons:
        problem = as_problem(reason)
        groups[type(problem), problem.cause].append((label, problem))
    merged = {}
    for group in groups.values():
        labels, problems = zip(*group, strict=True)
        distinct = list(dict.fromkeys(problems))
        only_paths_differ = problems[0].cause in (Cause.MISSING, Cause.LFS_POINTER)
        quoted = distinct[: 1 if only_paths_differ else MAX_EXAMPLES]
        examples = " ".join(f"Episode {labels[problems.index(problem)]}: {problem}" for problem in quoted)
        merged[labels] = replace(problems[0], message=examples) if len(distinct) > 1 else problems[0]
    return merged


def check_file(path: Path) -> None:
    with reading(path):
        if path.is_symlink() and not path.exists():
            fix = "Fetch it (with git-annex: `git annex get`)."
            raise DataError(f"{path} is a link to a file that is missing. {fix}", Cause.MISSING)
        if not path.is_file():
            raise DataError(f"{path} is missing. Copy or download it.", Cause.MISSING)
        if not path.stat().st_size:
            raise DataError(f"{path} is empty. Copy or download it again.", Cause.DAMAGED)
        if starts_with(path, LFS_POINTER):
            fix = "Run `git lfs pull` in that repository."
            raise DataError(f"{path} is a Git LFS pointer, not the data. {fix}", Cause.LFS_POINTER)


@contextmanager
def reading(what: object, advice: str = "It is damaged or incomplete: copy it again.") -> Iterator[None]:
    """For calls into a file format's library, which fails on a damaged file with nearly any kind of exception."""
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise DataError(f"Cannot read {what}: permission denied. Make it readable.", Cause.UNREADABLE) from error
    except Exception as error:
        detail = " ".join(str(error).split())[:200].rstrip(".")
        failure = f"Cannot read {what} ({type(error).__name__}: {detail})."
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in OUT_OF_RESOURCES:
            raise ReaderError(f"{failure} This process ran out of memory or of open files: see `ulimit -a`.") from error
        if isinstance(error, ImportError) or type(error) in MISUSE:
            raise ReaderError(
                f"{failure} If other programs read it, the fault is diffpolicy's or a library's: upgrade diffpolicy, "
                "or report this with the output of `pip list`."
            ) from error
        raise DataError(f"{failure} {advice}", Cause.DAMAGED) from error
