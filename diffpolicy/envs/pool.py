"""Many simulators, shared among processes. Workers import no torch, so they start quickly and stay small."""

import multiprocessing
import signal
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from diffpolicy.envs.environment import Environment, Outcome, close_env
from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import UserError

Order = int | np.ndarray
"""A seed to start an episode from, or actions (N,A) to carry out."""


class Stretch(NamedTuple):
    """What came of an order."""

    outcomes: list[Outcome]
    observations: list[dict[str, np.ndarray]]


class EnvPool:
    """Simulators in numbered slots. Of each key, only the last `key_steps[key]` steps of an order are observed."""

    def __init__(self, env: Mapping[str, Any], key_steps: Mapping[str, int], processes: int) -> None:
        self._own = _Simulators(env, key_steps)
        self._workers = []
        context = multiprocessing.get_context("spawn")  # a fork would inherit torch's thread pools
        for _ in range(processes - 1):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, dict(env), dict(key_steps)), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def carry_out(self, orders: Mapping[int, Order]) -> dict[int, Stretch]:
        count = len(self._workers) + 1
        own, *shares = [{slot: orders[slot] for slot in orders if slot % count == n} for n in range(count)]
        try:
            for (_, pipe), share in zip(self._workers, shares, strict=True):
                pipe.send(share)
            stretches = self._own.carry_out(own)
            for _, pipe in self._workers:
                if isinstance(reply := pipe.recv(), UserError):
                    raise reply
                stretches |= reply
        except (EOFError, ConnectionError) as error:
            raise UserError(
                "A simulator process died, with the error above or else for lack of memory. Try eval.processes=1."
            ) from error
        return stretches

    def close(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._own.close()


class _Simulators:
    def __init__(self, env: Mapping[str, Any], key_steps: Mapping[str, int]) -> None:
        self._env, self._key_steps = env, key_steps
        self._slots: dict[int, Environment] = {}

    def carry_out(self, orders: Mapping[int, Order]) -> dict[int, Stretch]:
        for slot in orders.keys() - self._slots.keys():
            self._slots[slot] = ENVS.build(self._env)
        return {slot: self._stretch(self._slots[slot], order) for slot, order in orders.items()}

    def close(self) -> None:
        while self._slots:
            close_env(self._slots.popitem()[1])

    def _stretch(self, env: Environment, order: Order) -> Stretch:
        if not isinstance(order, np.ndarray):
            env.reset(order)
            return Stretch([], [env.observe(self._key_steps)])
        stretch = Stretch([], [])
        for number, action in enumerate(order, start=1):
            stretch.outcomes.append(env.step(action))
            if stretch.outcomes[-1].done:
                break
            if keys := [key for key, steps in self._key_steps.items() if len(order) - number < steps]:
                stretch.observations.append(env.observe(keys))
        return stretch


def _serve(pipe: Connection, env: Mapping[str, Any], key_steps: Mapping[str, int]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    simulators = _Simulators(env, key_steps)
    with suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            try:
                pipe.send(simulators.carry_out(pipe.recv()))
            except UserError as error:
                pipe.send(error)
