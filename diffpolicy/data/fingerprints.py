"""Knows an episode by its actions and vectors, whatever its number, its file or its format."""

from collections.abc import Collection, Iterable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diffpolicy.data.copies import row_hashes
from diffpolicy.data.source import EpisodeSource
from diffpolicy.data.units import Ranges
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import check_version, read_json, write_json

FORMAT_VERSION = 1
FILE = "episodes.json"


class Summary(NamedTuple):
    fingerprints: dict[int, str]
    ranges: dict[str, dict[int, Ranges]]
    """Key -> episode, less those with a NaN or an infinity."""
    row_hashes: dict[int, np.ndarray]

    def of(self, episodes: Collection[int]) -> "Summary":
        def only(values: dict[int, Any]) -> dict[int, Any]:
            return {episode: value for episode, value in values.items() if episode in episodes}

        return Summary(
            only(self.fingerprints), {key: only(own) for key, own in self.ranges.items()}, only(self.row_hashes)
        )


class Split(NamedTuple):
    """The fingerprints of a run's episodes. `trained` includes those of the policy that it was fine-tuned from."""

    trained: frozenset[str]
    held_out: frozenset[str]


def summarise(source: EpisodeSource, keys: Sequence[str], episodes: Sequence[int]) -> Summary:
    summary = Summary({}, {key: {} for key in keys}, {})
    with progress("Reading vectors", len(episodes)) as advance, np.errstate(over="ignore"):
        for episode in episodes:
            digest, length, parts = sha256(), source.episode_lengths[episode], []
            for key in keys:
                values = source.read(key, episode, 0, length).reshape(length, -1)
                digest.update((rounded := values.astype("<f4")).tobytes())
                parts.append(rounded)
                if np.isfinite(rounded).all():
                    summary.ranges[key][episode] = Ranges.of(values.astype(float))
            summary.fingerprints[episode] = digest.hexdigest()[:16]
            summary.row_hashes[episode] = row_hashes(np.hstack(parts))
            advance()
    return summary


def write_split(run_dir: Path, trained: Iterable[str], held_out: Iterable[str]) -> None:
    content = {"trained": sorted(set(trained)), "held_out": sorted(set(held_out))}
    write_json(run_dir / FILE, {"format_version": FORMAT_VERSION, **content})


def run_of(policy_folder: Path) -> Path:
    """Where its run would be, if the policy is still in a checkpoint."""
    return policy_folder.resolve().parent.parent.parent


def read_split(policy_folder: Path) -> Split | None:
    """None for a policy that is apart from its run, or older than these records."""
    if not (path := run_of(policy_folder) / FILE).exists() or not path.with_name("config.yaml").exists():
        return None
    content = read_json(path)
    check_version(path, content.get("format_version"), FORMAT_VERSION)
    require(all(isinstance(content.get(name), list) for name in Split._fields), f"{path} is damaged. Restore it.")
    return Split(*(frozenset(map(str, content[name])) for name in Split._fields))
