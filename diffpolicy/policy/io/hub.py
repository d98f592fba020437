"""Policies on the Hugging Face Hub, fetched file by file."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from diffpolicy.data.io.hub import Address, is_address

__all__ = ["HubFolder", "is_address", "is_downloaded"]


def is_downloaded(folder: Path) -> bool:
    """Whether `folder` lies in a cache of the Hub's, whose files must stay as they were published."""
    return any(p.name == "snapshots" and p.parent.name.startswith("models--") for p in folder.resolve().parents)


class HubFolder(Address):
    def pinned_to(self, fetched: Path) -> Self:
        """This folder at the commit that one of its files came from, whatever has been pushed since."""
        return replace(self, revision=fetched.parents[len(self.parts)].name)

    def fetch(self, name: str) -> Path | None:
        """A file's place in the cache, downloaded if need be. None if the repository has no such file."""
        from huggingface_hub import errors, hf_hub_download

        with self.downloading(f"{name} of {self.address}", "model"):
            try:
                return Path(hf_hub_download(self.repo, "/".join([*self.parts, name]), revision=self.revision))
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):
                    raise
                return None
