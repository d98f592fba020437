"""The robot's side of `diffpolicy serve`. The server and simulated rollouts share its wire format and controller."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from diffpolicy_client.agent import ChunkAgent
from diffpolicy_client.alerts import Alert
from diffpolicy_client.controller import Controller
from diffpolicy_client.limits import Limits

if TYPE_CHECKING:
    from diffpolicy_client.connection import Client, ServerError

__all__ = ["Alert", "ChunkAgent", "Client", "Controller", "Limits", "ServerError"]


def __getattr__(name: str) -> Any:
    """Only connections need websockets and msgpack, which diffpolicy may be installed without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from diffpolicy_client import connection

    return getattr(connection, name)
