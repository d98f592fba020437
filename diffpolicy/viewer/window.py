"""Where recordings go: to a new window of Rerun's viewer, or to a file."""

import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import staged

LOOPBACK = "127.0.0.1"
SECONDS_TO_OPEN = 60


def check_target(file: Path | None, option: str) -> None:
    """Refuse now what would fail after the work. `option` is how the user names a file."""
    if file:
        is_fit = file.suffix == ".rrd" and not file.is_dir()
        require(is_fit, f"{option} must name a file that ends in .rrd, not {file}.")
    else:
        has_display = sys.platform != "linux" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
        require(has_display, f"This machine has no display. Save the view with {option} FILE.rrd.")


def start_module(*arguments: str, **options: Any) -> Popen[bytes]:
    """In a process group of its own, which Ctrl-C does not reach. It imports nothing from the working folder."""
    return Popen([sys.executable, "-P", "-m", *arguments], process_group=0, **options)


def open_window(option: str) -> tuple[str, Popen[bytes]]:
    """Returns its address, and its process, which outlives this one.

    Rerun's own `spawn` is not used, since in many releases the viewer then accepts data from any machine.
    """
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    command = "rerun_cli", "--bind", LOOPBACK, "--port", str(port), "--expect-data-soon"
    viewer = start_module(*command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
    deadline = time.monotonic() + SECONDS_TO_OPEN
    while viewer.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return f"rerun+http://{LOOPBACK}:{port}/proxy", viewer
        time.sleep(0.1)
    raise UserError(f"Rerun's viewer did not open. Run `rerun` to see why, or save the view with {option} FILE.rrd.")


@contextmanager
def sent_to(file: Path | None, streams: Sequence[Any]) -> Iterator[None]:
    """What the block logs to these recordings goes to one file, or without one to a new window."""
    if file:
        with staged(file) as draft:
            parts = [draft.with_name(f"{number}_{file.name}") for number in range(len(streams))]
            for stream, part in zip(streams, parts, strict=True):
                stream.save(part)
            yield
            for stream in streams:
                stream.disconnect()
            paths = [str(path.absolute()) for path in (draft, *parts)]
            merge = start_module("rerun_cli", "rrd", "merge", "--output", *paths, stdin=DEVNULL, stderr=PIPE)
            errors = merge.communicate()[1].decode(errors="replace")
            require(not merge.returncode, f"Cannot write {file}: {errors[-300:]} Check the free disk space.")
    else:
        address, _ = open_window("--output")
        for stream in streams:
            stream.connect_grpc(address)
        yield
        for stream in streams:
            stream.disconnect()
