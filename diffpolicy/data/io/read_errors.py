"""Turns the many ways in which a file can be unreadable into a message with the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from diffpolicy.data.problems import Cause, DataError
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import LFS_POINTER, starts_with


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
    """For calls into a file format's library, which fails on a damaged file with any kind of exception."""
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {what}: permission denied. Make it readable.") from error
    except Exception as error:
        detail = " ".join(str(error).split())[:200].rstrip(".")
        raise DataError(f"Cannot read {what} ({type(error).__name__}: {detail}). {advice}", Cause.DAMAGED) from error
