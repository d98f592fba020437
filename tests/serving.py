"""Servers for the tests: on loopback, on a free port."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from diffpolicy.deploy.server import Server
from diffpolicy.deploy.session import Session


@contextmanager
def serving(policy, seed=0, limits=None, history="requests", session_options=None, **options):
    """Yields the address."""
    server = Server(lambda: Session(policy, seed, limits, history, **session_options or {}), **options)
    port, stop = Future(), Future()

    async def serve():
        async with server.listen("127.0.0.1", 0) as chosen:
            port.set_result(chosen)
            await asyncio.wrap_future(stop)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(asyncio.run, serve())
        try:
            yield f"ws://127.0.0.1:{port.result(timeout=120)}"
        finally:
            stop.set_result(None)
            running.result()
