"""Work on many files at once. The decoders release the interpreter lock, so threads suffice."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from diffpolicy.utils.console import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def in_parallel(title: str, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Results in order. After an error or Ctrl-C, the items under way are finished and no others begun."""
    results = []
    with progress(title, len(items)) as advance, ThreadPoolExecutor(THREADS) as pool:
        for result in pool.map(work, items):  # leaving this loop early cancels the rest
            results.append(result)
            advance()
    return results
