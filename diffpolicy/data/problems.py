"""What can be wrong with a dataset, as values that are collected, grouped by cause and reported."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, TypeVar

from diffpolicy.utils.errors import UserError

Result = TypeVar("Result")

MAX_EXAMPLES = 3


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
