"""Datasets on the Hugging Face hub."""

import glob
import re
from pathlib import Path

from diffpolicy.errors import UserError, require

SCHEME = "hf://"
ADDRESS = re.compile(
    r"hf://(?:datasets/(?=[^/]+/))?(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<part>.*))?"
)


def download_dataset(address: str) -> Path:
    """`hf://owner/name[@revision][/part]` in the hub's cache, fetching only what is not there yet."""
    from huggingface_hub import snapshot_download

    match = ADDRESS.fullmatch(address)
    if not match or ".." in address.split("/"):
        raise UserError(f"{address} is no dataset's address. Write hf://owner/name or hf://owner/name@revision.")
    part = (match["part"] or "").strip("/")
    patterns = [glob.escape(part), f"{glob.escape(part)}/*"] if part else None
    try:
        folder = snapshot_download(
            match["name"], repo_type="dataset", revision=match["revision"], allow_patterns=patterns
        )
    except Exception as error:  # the hub's own, the HTTP library's of the day, or a full disk
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"Cannot download {address} ({type(error).__name__}: {cause})\n"
            "Check the name, the revision and the connection. For a private or gated dataset, run `hf auth login`."
        ) from error
    path = Path(str(folder)) / part
    require(path.exists(), f"{match['name']} has no file or folder '{part}'. Check the address.")
    return path
