"""Shows a served robot. Another process draws it at the lowest priority, and what it has no time for is dropped."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from threading import Thread
from typing import Any

from diffpolicy.utils.console import log
from diffpolicy.viewer.window import open_window
from diffpolicy_client.wire import pack

MAX_WAITING, SECONDS_TO_FINISH = 64, 10
LENGTH_BYTES = 8


class LiveView:
    """In a new window, or else into `file`. `about` is the policy's metadata."""

    def __init__(self, about: Mapping[str, Any], file: Path | None) -> None:
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"")
        target = {"file": str(file)} if file else {"address": open_window("--view")}
        command = [sys.executable, "-m", "diffpolicy.viewer.live_drawing"]
        # In a session of its own, so that after Ctrl-C it still finishes the file.
        self._drawer = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        if hasattr(os, "setpriority"):
            os.setpriority(os.PRIO_PROCESS, self._drawer.pid, 19)
        self._waiting: Queue[dict[str, Any] | None] = Queue(MAX_WAITING)
        self._waiting.put({"about": json.dumps(about), **target})
        self._sender = Thread(target=self._send_all, name="diffpolicy-view", daemon=True)
        self._sender.start()

    def show(self, robot: str, chunk: dict[str, Any]) -> None:
        """Never waits. `chunk` has `observation`, `actions` and `alerts`, and must not be changed afterwards."""
        with suppress(Full):
            self._waiting.put_nowait(chunk | {"robot": robot, "time": time.monotonic()})

    def close(self) -> None:
        with suppress(Full, subprocess.TimeoutExpired):
            self._waiting.put(None, self._sender.is_alive(), SECONDS_TO_FINISH)
            self._drawer.wait(SECONDS_TO_FINISH)
        self._drawer.kill()

    def _send_all(self) -> None:
        assert self._drawer.stdin
        try:
            with self._drawer.stdin as pipe:
                for message in map(pack, iter(self._waiting.get, None)):
                    pipe.writelines([len(message).to_bytes(LENGTH_BYTES), message])
                    pipe.flush()
        except OSError:
            log.warning("The live view has stopped. The robot is still served.")
