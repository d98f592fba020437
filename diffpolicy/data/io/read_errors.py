"""Turns the many ways in which a file can be unreadable into a message with the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from diffpolicy.utils.errors import UserError, require

LFS_POINTER = b"version https://git-lfs"


def check_file(path: Path) -> None:
    with reading(path):
        require(
            path.exists() or not path.is_symlink(),
            f"{path} is a link to a file that is missing. Fetch it (with git-annex: `git annex get`).",
        )
        require(path.is_file(), f"{path} is missing. Copy or download it.")
        with path.open("rb") as file:
            head = file.read(len(LFS_POINTER))
    require(head, f"{path} is empty. Copy or download it again.")
    require(head != LFS_POINTER, f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in that repository.")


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
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise UserError(f"Cannot read {what} ({type(error).__name__}: {cause}). {advice}") from error
