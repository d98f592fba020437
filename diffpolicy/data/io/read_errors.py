"""Turns the many ways in which a file can be unreadable into a message with the fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from diffpolicy.data.problems import Cause, DataError, ReaderError
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import LFS_POINTER, starts_with

MISUSE = (TypeError, AttributeError, NameError)
"""What a library raises when it is called wrongly, as after a change of its interface. Not their subclasses."""
OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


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
