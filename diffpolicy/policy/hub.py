"""Policies on the Hugging Face Hub, addressed as `hf://owner/name[@revision][/folder]`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from diffpolicy.errors import UserError

SCHEME = "hf:/"  # what is left of hf:// in a Path
ADDRESS = re.compile(r"hf://?(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?(?P<folder>/.*)?")


def is_address(path: str | Path) -> bool:
    return _spelt(path).startswith(SCHEME)


def is_downloaded(folder: Path) -> bool:
    """Whether `folder` lies in a cache of the Hub's, whose files must stay as they were published."""
    return any(p.name == "snapshots" and p.parent.name.startswith("models--") for p in folder.resolve().parents)


@dataclass(frozen=True)
class HubFolder:
    address: str
    repo: str
    revision: str | None
    parts: tuple[str, ...]

    @classmethod
    def parse(cls, address: str | Path) -> Self:
        spelt = _spelt(address)
        match = ADDRESS.fullmatch(spelt)
        if not match or ".." in re.split(r"[/\\@]", unquote(spelt)):
            raise UserError(f"{address} is not a Hub address. Write hf://owner/name[@revision][/folder].")
        revision = match["revision"] and unquote(match["revision"])
        parts = tuple(part for part in (match["folder"] or "").split("/") if part not in ("", "."))
        return cls(f"hf://{spelt[match.start('repo') :]}", match["repo"], revision, parts)

    def pinned_to(self, fetched: Path) -> Self:
        """This folder at the commit that one of its files came from, whatever has been pushed since."""
        return replace(self, revision=fetched.parents[len(self.parts)].name)

    def fetch(self, name: str) -> Path | None:
        """A file's place in the cache, downloaded if need be. None if the repository has no such file."""
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.repo, "/".join([*self.parts, name]), revision=self.revision))
        except errors.HFValidationError as error:
            raise UserError(f"{self.address} is not a Hub address: {error}") from error
        except errors.RepositoryNotFoundError as error:
            raise UserError(
                f"The Hub has no model {self.repo} that you may read. Check the name; if it is private or gated, "
                "get access and run `hf auth login`, or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise UserError(f"{self.repo} has no branch, tag or commit '{self.revision}'. Check the name.") from error
        except errors.LocalEntryNotFoundError as error:
            raise UserError(
                f"{name} of {self.address} is not in the cache, and the Hub cannot be reached. "
                "Check the network, and that HF_HUB_OFFLINE is not set."
            ) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            # The client's releases use different HTTP libraries, whose errors share no base.
            raise UserError(f"Downloading {name} of {self.address} failed: {error}. Try again.") from error


def _spelt(path: str | Path) -> str:
    return path if isinstance(path, str) else path.as_posix()
