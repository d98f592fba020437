"""Knows an episode by its actions and vectors, whatever its number, file or format; and its copies, even if trimmed."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from diffpolicy.data.problems import Problem, attempt
from diffpolicy.data.profile import read_trajectory
from diffpolicy.data.source import EpisodeSource, episode_numbers
from diffpolicy.data.units import Ranges
from diffpolicy.utils.console import progress
from diffpolicy.utils.errors import require
from diffpolicy.utils.files import check_version, read_json, write_json
from diffpolicy.utils.text import listed

FORMAT_VERSION = 1
FILE = "episodes.json"

MIN_ROWS = 8  # distinct ones: episodes that hardly change may agree by chance
SHARED = 0.95  # of the shorter episode's distinct rows: scripted ones may share a long approach
CODEC_ERROR = 0.01  # of a frame's range, for a copy that was encoded again


class Summary(NamedTuple):
    fingerprints: dict[int, str]
    ranges: dict[str, dict[int, Ranges]]
    """Key -> episode, less those with a NaN or an infinity."""
    row_hashes: dict[int, np.ndarray]

    def of(self, episodes: Collection[int]) -> "Summary":
        def only(values: dict[int, Any]) -> dict[int, Any]:
            return {episode: value for episode, value in values.items() if episode in episodes}

        ranges = {key: only(own) for key, own in self.ranges.items()}
        return Summary(only(self.fingerprints), ranges, only(self.row_hashes))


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


def row_hashes(values: np.ndarray) -> np.ndarray:
    """(N, columns) -> a uint64 for each distinct row."""
    with np.errstate(over="ignore"):
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32).astype(np.uint64)
    return np.unique(bits @ np.random.default_rng(0).integers(2**64, size=bits.shape[1], dtype=np.uint64))


def find_copies(hashes: Mapping[int, np.ndarray]) -> dict[int, int]:
    """From each episode's `row_hashes`: each copy -> its original, which is the longest and then the first."""
    episodes = sorted((e for e in hashes if len(hashes[e]) >= MIN_ROWS), key=lambda e: (-len(hashes[e]), e))
    if not episodes:
        return {}
    counts = [len(hashes[episode]) for episode in episodes]
    _, first, row = np.unique(np.concatenate([hashes[e] for e in episodes]), return_index=True, return_inverse=True)
    first_seen_in = np.split(np.repeat(np.arange(len(episodes)), counts)[first][row], np.cumsum(counts)[:-1])
    copies: dict[int, int] = {}
    for rank, (episode, owners) in enumerate(zip(episodes, first_seen_in, strict=True)):
        # Rows that many share, as of a scripted start, were first seen before the original.
        original = episodes[owners[owners != rank].max(initial=0)]
        if rank and np.isin(hashes[episode], hashes[original]).sum() >= int(SHARED * len(owners)):
            copies[episode] = copies.get(original, original)
    return dict(sorted(copies.items()))


def true_copies(source: EpisodeSource, copies: Mapping[int, int], keys: Sequence[str]) -> dict[int, int]:
    """Less the replays, which repeat a motion before another scene or sentence. The first of `keys` is an action."""
    others = [key for key in keys if source.keys[key].kind != "vector"]

    def is_same(copy: int, original: int) -> bool:
        ours, theirs = (read_trajectory(source, (), keys[:1], episode).actions for episode in (copy, original))
        row = 1 + int(np.abs(np.diff(ours, axis=0)).sum(1).argmax())  # in mid-motion, so that it occurs once
        other_row = int(np.abs(theirs - ours[row]).sum(1).argmin())
        places = (copy, row, row + 1), (original, other_row, other_row + 1)
        return all(_are_alike(*(attempt(source.read, key, *place) for place in places)) for key in others)

    return {copy: original for copy, original in copies.items() if not others or is_same(copy, original)}


def describe_copies(source: EpisodeSource, copies: Mapping[int, int]) -> str:
    numbers = episode_numbers(source)
    pairs = listed([f"{source.label(copy)} of {source.label(original)}" for copy, original in copies.items()])
    return (
        f"Some episodes are copies of others: {pairs}. Each stays on its original's side of the split, and counts "
        f"twice unless data.exclude has {listed([numbers[episode] for episode in copies])}."
    )


def _are_alike(first: np.ndarray | Problem, second: np.ndarray | Problem) -> bool:
    if isinstance(first, Problem) or isinstance(second, Problem):
        return False
    if first.dtype.kind == "U":
        return np.array_equal(first, second)
    first, second = (np.nan_to_num(frame.astype(float), posinf=0, neginf=0) for frame in (first, second))
    return bool(np.abs(first - second).mean() <= CODEC_ERROR * np.ptp(first))
