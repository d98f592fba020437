"""Eight clients that mix right requests with malformed ones, oversized ones and sudden disconnects."""

import logging
import socket
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from websockets import ConnectionClosed
from websockets.sync.client import connect

from diffpolicy.deploy.session import Session
from diffpolicy.policy import Policy
from diffpolicy_client import protocol
from diffpolicy_client.wire import pack, unpack

CLIENTS = 8
STEPS = 12
CHANCES = {"right": 0.8, "refused": 0.14, "oversized": 0.02, "dropped": 0.04}
SILENT = logging.Logger("soak", logging.CRITICAL)  # websockets objects to its socket being cut


def soak(address: str, policy: Policy, rounds: Iterable[object], pause: float) -> Counter[str]:
    """Counts how requests ended, and as "wrong" any reply but an undisturbed one's. The clients share `rounds`."""
    scripts = [_script(policy, seed) for seed in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as threads:
        jobs = [threads.submit(_client, address, script, seed, rounds, pause) for seed, script in enumerate(scripts)]
        return sum((job.result() for job in jobs), Counter())


def _script(policy: Policy, seed: int) -> list[tuple[bytes, np.ndarray]]:
    """An episode of single observations, each with the chunk that it must bring."""
    spec, random, session = policy.spec, np.random.default_rng(seed), Session(policy, seed)
    video = {
        key: random.uniform(0, 255, (STEPS, *kind.tensor_shape)).astype(kind.dtype)
        for key, kind in spec.modalities.items()
    }
    script = []
    for step in range(STEPS):
        opening = {} if step else {protocol.RESET: True, protocol.SEED: seed}
        request = {key: values[step] for key, values in video.items()} | opening
        script.append((pack(request), session.infer(request)["actions"]))
    return script


def _client(
    address: str, script: list[tuple[bytes, np.ndarray]], seed: int, rounds: Iterable[object], pause: float
) -> Counter[str]:
    random, counts, turns = np.random.default_rng(seed), Counter[str](), iter(rounds)
    while True:
        with connect(address, compression=None, proxy=None, open_timeout=60, logger=SILENT) as connection:
            metadata, step = unpack(connection.recv(60, decode=False)), 0
            for _ in turns:
                time.sleep(pause)
                request, expected = script[step % STEPS]
                event = str(random.choice(list(CHANCES), p=list(CHANCES.values())))
                if event == "right":
                    connection.send(request)
                    reply, step = connection.recv(60), step + 1
                    is_right = isinstance(reply, bytes) and np.array_equal(unpack(reply)["actions"], expected)
                elif event == "refused":
                    wrong_shapes = pack(dict.fromkeys(metadata["observations"], np.zeros((7, 7))))
                    connection.send([request[:-3], random.bytes(40), wrong_shapes][random.integers(3)])
                    reply = connection.recv(60)
                    is_right = isinstance(reply, str) and "Traceback" not in reply
                elif event == "oversized":
                    is_right = True
                    with suppress(ConnectionClosed):
                        connection.send(bytes(metadata["max_message_bytes"] + 1))
                        connection.recv(60)
                        is_right = False
                else:
                    connection.send(request)
                    connection.socket.shutdown(socket.SHUT_RDWR)
                    is_right = True
                counts[event if is_right else "wrong"] += 1
                if event in ("oversized", "dropped"):
                    break
            else:
                return counts
