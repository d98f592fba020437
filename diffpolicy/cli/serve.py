"""`diffpolicy serve`"""

import ipaddress
import math
import os
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any

from diffpolicy.cli.help import new_parser
from diffpolicy.cli.output import say
from diffpolicy.utils.errors import import_extra, require
from diffpolicy.viewer.window import check_target
from diffpolicy_client import Limits
from diffpolicy_client.protocol import API_KEY_VARIABLE


def run_serve(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    for module in ("websockets.asyncio.server", "msgpack"):
        import_extra(module, "serve")
    view_file = Path(options.view).expanduser() if options.view else None
    if options.view is not None:
        import_extra("rerun", "view")
        check_target(view_file, "--view")
    from diffpolicy.data.io.recorder import Recorder
    from diffpolicy.deploy.server import Server
    from diffpolicy.deploy.session import Session
    from diffpolicy.policy.collecting import load_for_trials
    from diffpolicy.policy.metadata import names_by_key
    from diffpolicy.viewer.live import LiveView

    changes = {} if options.noise_scale is None else {"process": {"noise_scale": options.noise_scale}}
    policy, collector = load_for_trials(options.path, options.device, options.collect, **changes)
    recorder = options.record and Recorder(options.record.expanduser(), policy.fps, names_by_key(policy.spec))
    new_session = partial(
        Session,
        policy,
        seed=options.seed,
        limits=Limits(options.low, options.high, options.max_step),
        history=options.history,
        strict=options.strict,
        rename=dict(pair.split("=", 1) for pair in options.rename),
        recorder=recorder,
        collector=collector,
    )
    max_message_bytes = options.max_message_mb and math.ceil(options.max_message_mb * 2**20)
    if not (options.api_key or options.no_api_key or _is_loopback(options.host)):
        options.api_key = token_hex(16)
        say(f"Key       {options.api_key}  Give it to the client as api_key, or in {API_KEY_VARIABLE}", style="bold")
    with ExitStack() as stack:
        if recorder:
            stack.callback(recorder.close)
        show = None
        if options.view is not None:
            show = stack.enter_context(closing(LiveView(policy.spec.metadata, view_file))).show
        server = Server(new_session, options.api_key, options.max_connections, max_message_bytes, show)
        server.run(options.host, options.port, partial(_announce, options))


def _announce(options: Namespace, metadata: dict[str, Any], port: int) -> None:
    for key, entry in metadata["observations"].items():
        say(f"Takes     {key}: {entry['dtype']} {tuple(entry['shape'])}")
    say(f"Gives     actions: float32 {metadata['n_action_steps'], metadata['action_dim']}")
    if metadata["fps"]:
        say(f"Rate      {metadata['fps']:g} Hz")
    if metadata["encodes_history"] and options.history == "requests":
        say(
            f"History   {metadata['n_obs_steps']} consecutive steps. A client that sends one observation per chunk, as "
            "openpi's broker does, must stack them, or needs a policy trained with policy.n_obs_steps=1."
        )
    if options.record:
        say(f"Records   {options.record}")
    host = f"[{options.host}]" if ":" in options.host else options.host
    say(f"Serving   ws://{host}:{port} until Ctrl-C", style="bold")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse(arguments: Sequence[str]) -> Namespace:
    parser = new_parser("serve")
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)")  # argparse takes -inf and -1e-3 for flags
    add = parser.add_argument
    add("path", help="a run folder, a checkpoint, a policy folder or hf://owner/name")
    add("--host", default="127.0.0.1", help="0.0.0.0 admits other machines (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--seed", type=int, default=0, help="where each connection's noise starts (default: %(default)s)")
    add("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the quickest present)")
    history = "what comes before a request's single observation: the earlier requests' (default), or itself"
    add("--history", choices=["requests", "repeat"], default="requests", help=history)
    add("--rename", nargs="+", action="extend", default=[], metavar="THEIRS=OURS", help="as images/cam_high=top")
    add("--strict", action="store_true", help="refuse an observation that raises an alert")
    add("--record", type=Path, metavar="DIR", help="keep the episodes there, as a dataset")
    add("--collect", action="store_true", help="record trials for `improve`, of the run's candidate if it has one")
    add("--view", nargs="?", const="", metavar="FILE.rrd", help="show the robot live in Rerun, or save that view")
    add("--noise-scale", type=float, metavar="X", help="how much chunks vary (default: the policy's own)")
    key = parser.add_mutually_exclusive_group().add_argument
    key("--api-key", help=f"for clients to show (default: ${API_KEY_VARIABLE}, or beyond this machine a new one)")
    key("--no-api-key", action="store_true", help="let anyone who can reach the port use the policy")
    add("--max-connections", type=int, default=16, metavar="N", help="default: %(default)s")
    add("--max-message-mb", type=float, metavar="MB", help="default: a whole history and 16 MB")
    limits = parser.add_argument_group("limits on actions", "One number, or one a column; inf frees a column.")
    limit = partial(limits.add_argument, type=float, nargs="+", metavar="X")
    limit("--low", default=-math.inf, help="the lower bound")
    limit("--high", default=math.inf, help="the upper bound")
    limit("--max-step", default=math.inf, help="the largest change from one action to the next")

    options = parser.parse_args(arguments)
    if options.api_key is None and not options.no_api_key:
        options.api_key = os.getenv(API_KEY_VARIABLE)
    require(options.host, "--host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for all.")
    require(options.record or not options.collect, "--collect needs a folder for the trials: --record DIR")
    require(all("=" in pair for pair in options.rename), "Give --rename as THEIRS=OURS, with the client's key first.")
    require(0 <= options.port <= 65535, "--port must be 0 to 65535.")
    require(0 <= options.seed < 2**63, "--seed must be 0 or more, and below 2**63.")
    require(options.max_connections > 0, "--max-connections must be 1 or more.")
    megabytes = options.max_message_mb
    require(megabytes is None or 0 < megabytes <= 4096, "--max-message-mb must be over 0, and at most 4096.")
    require(
        options.api_key is None or re.fullmatch(r"[!-~]+", options.api_key),
        f"The API key (--api-key or {API_KEY_VARIABLE}) is empty, or holds spaces or characters beyond ASCII. "
        "Choose another, or unset it.",
    )
    return options
