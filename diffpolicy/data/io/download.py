"""Fetches a published dataset."""

from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO
from urllib.request import urlopen
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

from diffpolicy.data.io.zarr_source import ZarrSource
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import staged

PUSHT_URL = "https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip"
PUSHT_MEMBER = "pusht/pusht_cchi_v7_replay.zarr"
MAX_BYTES = 8 << 30
TIMEOUT_SECONDS = 60


def download_dataset(url: str, member: str, folder: Path) -> Path:
    """Unpack the replay buffer `member` of the zip at `url` to `folder / member`, whole or not at all."""
    require(url.startswith(("https://", "http://")), f"{url} is not an http or https address.")
    target = folder / member
    if not target.exists():
        with staged(target) as draft, TemporaryFile(dir=draft.parent) as archive:
            _fetch(url, archive)
            try:
                _unpack(ZipFile(archive), member, draft)
            except (BadZipFile, ZlibError) as error:
                raise UserError(f"{url} did not give a valid zip file ({error}). Try again.") from error
            ZarrSource(draft)
    return target


def _fetch(url: str, file: IO[bytes]) -> None:
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            expected = response.length
            with progress("Downloading", expected) as advance:
                while block := response.read(1 << 18):
                    advance(file.write(block), f"{file.tell() / 1e6:.0f} MB")
                    require(max(file.tell(), expected or 0) <= MAX_BYTES, _too_large(url))
    except (OSError, HTTPException) as error:
        raise UserError(f"Cannot download {url}: {error}. Check the network, or give a mirror as --url.") from error
    require(expected in (None, file.tell()), f"The download stopped at {file.tell()} of {expected} bytes. Try again.")


def _unpack(archive: ZipFile, member: str, target: Path) -> None:
    wanted = [entry for entry in archive.infolist() if entry.filename.startswith(f"{member}/") and not entry.is_dir()]
    require(wanted, f"The archive has no {member}. Check the address.")
    require(sum(entry.file_size for entry in wanted) <= MAX_BYTES, _too_large("The unpacked archive"))
    for entry in wanted:
        entry.filename = entry.filename.removeprefix(f"{member}/")
        archive.extract(entry, target)  # writes plain files only, and never outside `target`


def _too_large(what: str) -> str:
    return f"{what} is past the limit of {MAX_BYTES >> 30} GB, so it is not this dataset. Check the address."
