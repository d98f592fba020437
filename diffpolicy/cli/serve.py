"""`diffpolicy serve`"""

from __future__ import annotations

import asyncio
import ipaddress
import math
import os
import re
import signal
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import diffpolicy
from diffpolicy.utils.console import say, warn
from diffpolicy.utils.errors import import_extra, require
from diffpolicy_client import Limits
from diffpolicy_client.protocol import API_KEY_VARIABLE

if TYPE_CHECKING:
    from diffpolicy.deploy.server import Server


def run(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    for module in ("websockets.asyncio.server", "msgpack"):
        import_extra(module, "serve")
    from diffpolicy.deploy.server import Server
    from diffpolicy.deploy.session import Session

    policy = diffpolicy.load(options.path, options.device)
    limits = Limits(options.low, options.high, options.max_step)
    server = Server(
        partial(Session, policy, options.seed, limits, options.history),
        options.api_key,
        options.max_connections,
        options.max_message_mb and math.ceil(options.max_message_mb * 2**20),
    )
    asyncio.run(_serve_until_stopped(server, options))


async def _serve_until_stopped(server: Server, options: Namespace) -> None:
    stopped = asyncio.Event()
    with suppress(NotImplementedError):  # on Windows
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    async with server.listen(options.host, options.port) as port:
        if not options.api_key and not _is_loopback(options.host):
            warn(f"Anyone who can reach this port can use the policy. Set {API_KEY_VARIABLE} to require a key.")
        for key, seen in server.metadata["observations"].items():
            say(f"Takes     {key}: {seen['dtype']} {tuple(seen['shape'])}")
        say(f"Gives     actions: float32 {server.metadata['n_action_steps'], server.metadata['action_dim']}")
        if (steps := server.metadata["n_obs_steps"]) > 1 and options.history == "requests":
            say(
                f"History   {steps} consecutive steps. A client that sends one observation per chunk, as openpi's "
                f"broker does, should stack its last {steps}, or else be served with --history repeat."
            )
        host = f"[{options.host}]" if ":" in options.host else options.host
        say(f"Serving   ws://{host}:{port} until Ctrl-C", style="bold")
        await stopped.wait()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse(arguments: Sequence[str]) -> Namespace:
    parser = ArgumentParser("diffpolicy serve", description="Answer robots' requests, in openpi's websocket protocol.")
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)")  # argparse takes -inf and -1e-3 for flags
    add = parser.add_argument
    add("path", help="a run folder, a checkpoint, a policy folder or hf://owner/name")
    add("--host", default="127.0.0.1", help="0.0.0.0 admits other machines (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--seed", type=int, default=0, help="where each connection's noise starts (default: %(default)s)")
    add("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best present)")
    add(
        "--history",
        choices=["requests", "repeat"],
        default="requests",
        help="what comes before a request's single observation: the earlier requests' (default), or itself",
    )
    add(
        "--api-key",
        default=os.environ.get(API_KEY_VARIABLE),
        help=f"for clients to show (default: ${API_KEY_VARIABLE})",
    )
    add("--max-connections", type=int, default=16, metavar="N", help="default: %(default)s")
    add("--max-message-mb", type=float, metavar="MB", help="default: a whole history and 16 MB")
    limit = partial(
        parser.add_argument_group("limits on actions", "One number, or one a column; inf frees a column.").add_argument,
        type=float,
        nargs="+",
        metavar="X",
    )
    limit("--low", default=-math.inf, help="the lower bound")
    limit("--high", default=math.inf, help="the upper bound")
    limit("--max-step", default=math.inf, help="the largest change from one action to the next")

    options = parser.parse_args(arguments)
    require(options.host, "--host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for all.")
    require(0 <= options.port <= 65535, "--port must be 0 to 65535.")
    require(0 <= options.seed < 2**63, "--seed must be 0 or more, and below 2**63.")
    require(options.max_connections > 0, "--max-connections must be 1 or more.")
    require(
        options.max_message_mb is None or 0 < options.max_message_mb <= 4096,
        "--max-message-mb must be over 0, and at most 4096.",
    )
    require(
        options.api_key is None or re.fullmatch(r"[!-~]+", options.api_key),
        f"The API key (--api-key or {API_KEY_VARIABLE}) is empty, or holds spaces or characters beyond ASCII. "
        "Choose another, or unset it to serve without one.",
    )
    return options
