"""Caps on what a test may use."""

import mmap
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def limited(name, amount):
    resource = pytest.importorskip("resource")
    kind = getattr(resource, name)
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextmanager
def little_memory():
    if sys.platform != "linux":
        pytest.skip("needs Linux to cap memory")
    used = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
    with limited("RLIMIT_DATA", used + 2**30):
        yield
