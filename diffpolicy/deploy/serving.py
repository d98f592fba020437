"""Serves a saved policy until it is stopped."""

import asyncio
import ipaddress
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from diffpolicy.deploy.server import Server
from diffpolicy.deploy.session import Session
from diffpolicy.policy import Policy
from diffpolicy.utils.console import warn
from diffpolicy_client.protocol import API_KEY_VARIABLE


def serve(
    policy: Policy,
    host: str,
    port: int,
    on_ready: Callable[[dict[str, Any], int], None],
    session_options: dict[str, Any],
    api_key: str | None = None,
    **server_options: Any,
) -> None:
    """Until Ctrl-C or SIGTERM. `on_ready` is given the server's metadata, and the port: a free one if `port` is 0."""
    server = Server(partial(Session, policy, **session_options), api_key, **server_options)

    async def until_stopped() -> None:
        stopped = asyncio.Event()
        with suppress(RuntimeError):  # on Windows, or outside the main thread
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
        async with server.listen(host, port) as chosen:
            if not api_key and not _is_loopback(host):
                warn(f"Anyone who can reach this port can use the policy. Set {API_KEY_VARIABLE} to require a key.")
            on_ready(server.metadata, chosen)
            await stopped.wait()

    asyncio.run(until_stopped())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
