"""Shows a served robot. Another process draws it at the lowest priority, and what it has no time for is dropped."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from subprocess import PIPE
from threading import Thread
from time import monotonic
from typing import Any

from diffpolicy.viewer.window import open_window, start_module
from diffpolicy_client.wire import pack

MAX_WAITING, NICENESS = 64, 19
LENGTH_BYTES = 8


class LiveView:
    """In a new window, or else into `file`. `about` is the policy's metadata."""

    def __init__(self, about: Mapping[str, Any], file: Path | None) -> None:
        self._file, target, window = file, str(file), None
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")  # so that a wrong path is refused now
        else:
            target, window = open_window("--view")
        self._drawer = start_module("diffpolicy.viewer.live_drawing", stdin=PIPE)
        if hasattr(os, "setpriority"):
            for process in filter(None, (self._drawer, window)):
                os.setpriority(os.PRIO_PGRP, process.pid, NICENESS)
        self._waiting: Queue[dict[str, Any] | None] = Queue(MAX_WAITING)
        self._waiting.put({"about": json.dumps(about), "file" if file else "address": target})
        Thread(target=self._send_all, name="diffpolicy-view", daemon=True).start()

    def show(self, robot: str, chunk: dict[str, Any]) -> None:
        """Never waits. `chunk` has `observation`, `actions` and `alerts`, and must not be changed afterwards."""
        with suppress(Full):
            self._waiting.put_nowait(chunk | {"robot": robot, "time": monotonic()})

    def close(self) -> None:
        """Waits for a file to be finished."""
        if not self._file:
            self._drawer.kill()
        self._waiting.put(None)
        self._drawer.wait()

    def _send_all(self) -> None:
        assert self._drawer.stdin
        chunks = iter(self._waiting.get, None)
        with suppress(OSError), self._drawer.stdin as pipe:
            for message in map(pack, chunks):
                pipe.writelines([len(message).to_bytes(LENGTH_BYTES), message])
                pipe.flush()
        for _ in chunks:  # the drawing process has died, which is no reason to stop the robot
            pass
