"""A connection to `diffpolicy serve`."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

from websockets.exceptions import ConnectionClosed, InvalidStatus, InvalidURI, WebSocketException
from websockets.sync.client import connect

from diffpolicy_client import protocol
from diffpolicy_client.agent import ChunkAgent
from diffpolicy_client.controller import Join
from diffpolicy_client.wire import pack, unpack

MAX_REPLY_BYTES = 16 << 20


class ServerError(RuntimeError):
    """The server refused a request. The connection stays open."""


class Client:
    """Has a history and noise of its own on the server, so give each robot its own client.

    `api_key` defaults to the variable DIFFPOLICY_API_KEY. A server that is gone, or silent for `timeout` seconds,
    raises ConnectionError and ends the connection.
    """

    def __init__(self, address: str = "ws://127.0.0.1:8000", api_key: str | None = None, timeout: float = 30) -> None:
        self._address, self._timeout = address if "://" in address else f"ws://{address}", timeout
        self._lock, self._resources = threading.Lock(), ExitStack()
        self._agent: ChunkAgent | None = None
        api_key = api_key or os.environ.get(protocol.API_KEY_VARIABLE)
        try:
            self._socket = self._resources.enter_context(
                connect(
                    self._address,
                    additional_headers={"Authorization": f"Api-Key {api_key}"} if api_key else None,
                    compression=None,
                    max_size=MAX_REPLY_BYTES,
                    proxy=None,
                    open_timeout=timeout,
                    close_timeout=min(timeout, 1),
                )
            )
        except InvalidURI as error:
            raise ValueError(f"{error}. Give an address such as ws://127.0.0.1:8000.") from None
        except InvalidStatus as error:
            reason = bytes(error.response.body or b"").decode(errors="replace").strip() or error
            raise ConnectionError(f"{self._address} refused the connection: {reason}") from None
        except (OSError, WebSocketException) as error:
            raise ConnectionError(f"Cannot reach {self._address} ({error}). Is `diffpolicy serve` running?") from None
        self.metadata = self._exchange(None)

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """One observation or a whole history -> {"actions": (steps, A), "server_timing": ...}."""
        return self._exchange(pack(request))

    def reset(self, seed: int | None = None) -> None:
        """Start an episode for `infer`. Agents have a `reset` of their own."""
        self.infer({protocol.RESET: True, protocol.SEED: seed})

    def agent(self, seed: int | None = None) -> ChunkAgent:
        """Acts as `policy.agent(seed)` does: it plays a chunk out, and then waits for the next."""
        return self.real_time_agent(seed, latency=0, join="plain")

    def real_time_agent(self, seed: int | None = None, latency: int | None = None, join: Join = "rtc") -> ChunkAgent:
        """Keeps moving while the next chunk is computed."""
        self._agent = ChunkAgent(self, seed, latency, join)
        return self._agent

    def close(self) -> None:
        with self._resources, suppress(ConnectionError):
            if self._agent and self.metadata.get("records"):
                self._agent.end_episode()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _exchange(self, request: bytes | None) -> dict[str, Any]:
        with self._lock:
            try:
                if request is not None:
                    self._socket.send(request)
                reply = self._socket.recv(self._timeout)
            except BaseException as error:
                self._resources.close()  # even on Ctrl-C: a late reply would pass for the next request's
                if isinstance(error, TimeoutError):
                    raise ConnectionError(f"{self._address} gave no reply in {self._timeout} seconds.") from None
                if isinstance(error, ConnectionClosed):
                    raise ConnectionError(f"The connection to {self._address} is closed: {error}") from None
                raise
        if isinstance(reply, str):
            raise ServerError(reply)
        return unpack(reply)
