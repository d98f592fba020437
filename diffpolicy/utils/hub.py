"""Addresses on the Hugging Face Hub, `hf://owner/name[@revision][/folder]`, and the files that they name."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from diffpolicy.utils.errors import UserError, require

SCHEME = "hf:/"  # what is left of hf:// in a Path
ADDRESS = re.compile(r"hf://?(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?(?P<folder>/.*)?")
DATASETS_PREFIX = re.compile(r"\Ahf://?datasets/(?=[^/]+/)")
LEROBOT_TAGS = ("v3.0", "v2.1", "v2.0")
OFFLINE_ADVICE = "Check the network, and that HF_HUB_OFFLINE is not set."


def is_address(path: str | Path) -> bool:
    return _as_text(path).startswith(SCHEME)


def is_downloaded(folder: Path) -> bool:
    """Whether `folder` lies in a cache of the Hub's, whose files must stay as they were published."""
    return any(p.name == "snapshots" and p.parent.name.startswith("models--") for p in folder.resolve().parents)


@dataclass(frozen=True)
class Address:
    address: str
    repo: str
    revision: str | None = None
    parts: tuple[str, ...] = ()

    @classmethod
    def parse(cls, address: str | Path) -> Self:
        text = _as_text(address)
        match = ADDRESS.fullmatch(text)
        if not match or ".." in re.split(r"[/\\@]", unquote(text)):
            raise UserError(f"{address} is not a Hub address. Write hf://owner/name[@revision][/folder].")
        revision = match["revision"] and unquote(match["revision"])
        parts = tuple(part for part in (match["folder"] or "").split("/") if part not in ("", "."))
        return cls(f"hf://{text[match.start('repo') :]}", match["repo"], revision, parts)

    def pinned_to(self, fetched: Path) -> Self:
        """This folder at the commit that one of its files came from, whatever has been pushed since."""
        return replace(self, revision=fetched.parents[len(self.parts)].name)

    def fetch(self, name: str) -> Path | None:
        """A model's file in the cache, downloaded if need be. None if the repository has no such file."""
        from huggingface_hub import errors, hf_hub_download

        with self.downloading(f"{name} of {self.address}", "model"):
            try:
                return Path(hf_hub_download(self.repo, "/".join([*self.parts, name]), revision=self.revision))
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):
                    raise
                return None

    @contextmanager
    def downloading(self, what: str, kind: str) -> Iterator[None]:
        """Explains the failures of the Hub's client. `kind` is `model` or `dataset`."""
        from huggingface_hub import errors

        try:
            yield
        except errors.HFValidationError as error:
            raise UserError(f"{self.address} is not a Hub address: {error}") from error
        except errors.RepositoryNotFoundError as error:
            raise UserError(
                f"The Hub has no {kind} {self.repo} that you may read. Check the name; if it is private or gated, "
                "get access and run `hf auth login`, or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise UserError(f"{self.repo} has no branch, tag or commit '{self.revision}'. Check the name.") from error
        except errors.LocalEntryNotFoundError as error:
            raise UserError(f"{what} is not cached, and the Hub cannot be reached. {OFFLINE_ADVICE}") from error
        except Exception as error:  # the client's releases use different HTTP libraries, whose errors share no base
            raise UserError(f"Downloading {what} failed: {' '.join(str(error).split())[:300]}. Try again.") from error


def download_dataset(location: str | Path) -> Path:
    """Its path in the Hub's cache, after fetching what is not there yet."""
    from huggingface_hub import snapshot_download

    hub = Address.parse(DATASETS_PREFIX.sub("hf://", _as_text(location)))
    part = "/".join(hub.parts)
    patterns = [glob.escape(part), f"{glob.escape(part)}/*"] if part else None
    with hub.downloading(hub.address, "dataset"):
        revision = hub.revision or _lerobot_tag(hub.repo)
        folder = snapshot_download(hub.repo, repo_type="dataset", revision=revision, allow_patterns=patterns)
    path = Path(str(folder)) / part
    require(path.exists(), f"{hub.repo} has no file or folder '{part}'. Check the address.")
    return path


def _lerobot_tag(repo: str) -> str | None:
    """LeRobot reads the tag of its format's version, and `main` may hold something else."""
    from huggingface_hub import errors, hf_hub_download

    for tag in LEROBOT_TAGS:
        with suppress(errors.RevisionNotFoundError, errors.EntryNotFoundError):
            hf_hub_download(repo, "meta/info.json", repo_type="dataset", revision=tag)
            return tag
    return None


def _as_text(path: str | Path) -> str:
    return path if isinstance(path, str) else path.as_posix()
