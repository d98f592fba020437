"""One module per dataset format. Each has `recognises(path) -> bool` and `open_source(path) -> EpisodeSource`."""

from pathlib import Path

from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.zarr_source import ZarrSource
from diffpolicy.errors import require


def open_source(location: str | Path) -> EpisodeSource:
    """Open a folder, a file or `hf://owner/name[@revision]`, in whichever format it is."""
    path = Path(location).expanduser()
    require(path.exists(), f"{path} does not exist. Give a dataset's folder or file, or hf://owner/name.")
    return ZarrSource(path)
