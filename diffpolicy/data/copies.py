"""Finds episodes that are the same recording, even if one has been trimmed or stored in another type."""

from collections.abc import Mapping, Sequence

import numpy as np

from diffpolicy.data.problems import Problem, attempt
from diffpolicy.data.profile import read_trajectory
from diffpolicy.data.source import EpisodeSource, episode_numbers
from diffpolicy.utils.text import listed

MIN_ROWS = 8  # distinct ones: episodes that hardly change may agree by chance
SHARED = 0.95  # of the shorter episode's distinct rows: scripted ones may share a long approach
CODEC_ERROR = 0.01  # of a frame's range, for a copy that was encoded again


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
        frames = (
            [attempt(source.read, key, e, n, n + 1) for e, n in ((copy, row), (original, other_row))] for key in others
        )
        return all(_are_alike(*pair) for pair in frames)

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
