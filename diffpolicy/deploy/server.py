"""openpi's websocket protocol. Each connection has its own `Session`, and one thread runs the policy for all."""

import asyncio
import hmac
import logging
import signal
import time
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import numpy as np
from websockets import CloseCode, ConnectionClosed, Request, Response, State
from websockets.asyncio.server import ServerConnection
from websockets.asyncio.server import serve as serve_websocket

from diffpolicy.deploy.session import Session
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError
from diffpolicy_client.alerts import Alert, AlertLog
from diffpolicy_client.protocol import AGENT, ALERTS, API_KEY_VARIABLE
from diffpolicy_client.wire import pack, unpack

SPARE_BYTES = 16 << 20  # for keys that the policy ignores, such as other cameras

# websockets logs a traceback for each port scan and dropped handshake.
_SILENT = logging.Logger("diffpolicy.websockets", logging.CRITICAL)


class Server:
    """By default a message may hold a whole history in float64, and 16 MB more. `on_chunk` gets the peer first."""

    def __init__(
        self,
        new_session: Callable[[], Session],
        api_key: str | None = None,
        max_connections: int = 16,
        max_message_bytes: int | None = None,
        on_chunk: Callable[[str, dict[str, Any]], None] | None = None,
    ) -> None:
        self._new_session, self._max_connections, self._on_chunk = new_session, max_connections, on_chunk
        self._authorization = api_key and f"Api-Key {api_key}".encode()
        self.metadata = new_session().metadata
        history_bytes = sum(np.asarray(values).nbytes for values in _blank_history(self.metadata).values())
        if self.metadata["records"]:  # an agent sends up to a chunk's steps at once
            history_bytes *= 1 + self.metadata["max_action_steps"] // self.metadata["n_obs_steps"]
        self.metadata["max_message_bytes"] = max_message_bytes or history_bytes + SPARE_BYTES
        self._admitted: list[ServerConnection] = []
        self._worker = ThreadPoolExecutor(1, "diffpolicy-serve")  # so that /healthz and pings never wait for it

    def run(self, host: str, port: int, on_ready: Callable[[dict[str, Any], int], None]) -> None:
        """Until Ctrl-C or SIGTERM. `on_ready` is given the metadata and the port."""

        async def until_stopped() -> None:
            stopped = asyncio.Event()
            with suppress(RuntimeError):  # on Windows, or outside the main thread
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
            async with self.listen(host, port) as chosen:
                on_ready(self.metadata, chosen)
                await stopped.wait()

        asyncio.run(until_stopped())

    @asynccontextmanager
    async def listen(self, host: str, port: int) -> AsyncIterator[int]:
        """Serve for as long as the block runs. Yields the port, which is a free one if `port` is 0."""
        with self._worker:
            await asyncio.wrap_future(self._worker.submit(self._warm_up))
            try:
                listener = await serve_websocket(
                    self._handle_connection,
                    host,
                    port,
                    process_request=self._admit,
                    compression=None,
                    max_size=self.metadata["max_message_bytes"],
                    max_queue=1,
                    close_timeout=2,
                    logger=_SILENT,
                )
            except (OSError, UnicodeError) as error:
                raise UserError(f"Cannot listen on {host}:{port}: {error}. Choose another --port or --host.") from None
            async with listener:
                yield next(iter(listener.sockets)).getsockname()[1]

    def _warm_up(self) -> None:
        """The first prediction may compile a kernel, which a robot should not wait for."""
        with suppress(UserError):  # blank observations need not make sense to the policy
            self._new_session().infer(_blank_history(self.metadata) | {AGENT: True})  # so not checked or recorded

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer in HTTP, or return None to open the websocket."""
        if request.path.partition("?")[0] == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        offered = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._authorization and not hmac.compare_digest(offered, self._authorization):
            refusal = f"The API key is missing or wrong. Give the client api_key, or set {API_KEY_VARIABLE}.\n"
            return connection.respond(HTTPStatus.UNAUTHORIZED, refusal)
        self._admitted = [other for other in self._admitted if other.state is not State.CLOSED]
        if len(self._admitted) >= self._max_connections:
            refusal = f"All {self._max_connections} connections are in use. Close one, or raise --max-connections.\n"
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, refusal)
        self._admitted.append(connection)
        return None

    async def _handle_connection(self, connection: ServerConnection) -> None:
        peer = ":".join(map(str, (connection.remote_address or ["A client"])[:2]))
        log.info(f"{peer} connected.")
        session = self._new_session()
        session.on_chunk = self._on_chunk and partial(self._on_chunk, peer)
        try:
            await self._answer_all(connection, session, peer)
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                log.warning(f"{peer} sent over {self.metadata['max_message_bytes']:,} bytes. See --max-message-mb.")
        except Exception:
            log.error(traceback.format_exc())
            with suppress(ConnectionClosed):
                await connection.send("The server failed on this request. Its own output has the details.")
                await connection.close(CloseCode.INTERNAL_ERROR)
        session.end_episode()
        log.info(f"{peer} left.")

    async def _answer_all(self, connection: ServerConnection, session: Session, peer: str) -> None:
        timing, last_refusal = dict[str, float](), None
        alert_log = AlertLog(say=lambda text: log.warning(f"{peer}: {text}"))
        await connection.send(pack(self.metadata))
        while True:
            message, started = await connection.recv(), time.perf_counter()
            reply = await asyncio.wrap_future(self._worker.submit(_answer, session, message, timing, alert_log))
            await connection.send(reply)
            timing = {"prev_total_ms": 1e3 * (time.perf_counter() - started)}
            if isinstance(reply, str) and reply != last_refusal:
                last_refusal = reply
                log.warning(f"Refused a request from {peer}: {reply}")


def _answer(session: Session, message: bytes | str, timing: dict[str, float], alert_log: AlertLog) -> bytes | str:
    """A refusal is text, on which openpi's clients raise."""
    if isinstance(message, str):
        return "A request must be a binary frame that holds a msgpack map, not text."
    try:
        request = unpack(message)
    except ValueError as error:
        return str(error)
    started = time.perf_counter()
    try:
        reply = session.infer(request)
    except UserError as error:
        return str(error)
    alert_log.report([Alert(**alert) for alert in reply.get(ALERTS, ())])
    return pack(reply | {"server_timing": {"infer_ms": 1e3 * (time.perf_counter() - started), **timing}})


def _blank_history(metadata: dict[str, Any]) -> dict[str, Any]:
    history: dict[str, Any] = {}
    for key, seen in metadata["observations"].items():
        if seen["dtype"] == "str":
            history[key] = next(iter(seen["sentences"]), "")  # a new one would load the sentence encoder
        else:
            dtype = np.uint8 if seen["dtype"] == "uint8" else np.float64
            history[key] = np.zeros((metadata["n_obs_steps"], *seen["shape"]), dtype)
    return history
