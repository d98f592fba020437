"""Many simulators, shared among processes. Workers import no torch, so they start quickly and stay small.

They are plain subprocesses: a fork would inherit torch's thread pools, and multiprocessing's `spawn` would run the
caller's script again. cloudpickle carries over a simulator that was defined in that script, or in a notebook.
"""

import os
import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np

from diffpolicy.envs.environment import Environment, Outcome, close_env
from diffpolicy.registry import ENVS
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError

# Ctrl-C is the parent's to handle. Replies take over stdout, so what a simulator prints goes to stderr.
WORKER = """
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
replies = open(os.dup(1), "wb")
os.dup2(2, 1)
from diffpolicy.envs.pool import run_worker
run_worker(open(0, "rb"), replies)
"""


class Transitions(NamedTuple):
    """The outcome of each action that was run, and whatever the policy will see of the observation after it."""

    outcomes: list[Outcome]
    observations: list[dict[str, np.ndarray]]


class EnvPool:
    """Simulators in numbered slots. A key is observed only `obs_steps[key]` steps before the end of a chunk."""

    def __init__(self, env: Mapping[str, Any], obs_steps: Mapping[str, range], processes: int) -> None:
        from diffpolicy.envs.gym.registry import portable_spec  # here, so that training needs no Gymnasium

        settings = ENVS.check(env)
        make_env = partial(ENVS[settings.pop("name")], **settings)
        self._local = _Simulators(make_env, dict(obs_steps))
        try:
            self._setup = cloudpickle.dumps((self._local, portable_spec(env))) if processes > 1 else b""
        except Exception as error:  # whatever the user's class refers to decides
            log.warning(f"Rollouts run in one process, since the simulator cannot be sent to others: {error}")
            self._setup, processes = b"", 1
        command, variables = [sys.executable, "-P", "-c", WORKER], {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._workers: list[Any] = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables)
            for _ in range(processes - 1)
        ]

    def reset(self, seeds: Mapping[int, int]) -> dict[int, dict[str, np.ndarray]]:
        """Start an episode in each given slot, and return its first observation."""
        return self._call("reset", seeds) if seeds else {}

    def step(self, actions: Mapping[int, np.ndarray]) -> dict[int, Transitions]:
        """Run each given slot's actions (N,A), or as many as its episode lasts."""
        return self._call("step", actions)

    def close(self) -> None:
        for worker in self._workers:
            with suppress(ConnectionError), worker:  # which closes its pipes and waits
                worker.kill()
        self._local.close()

    def _call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        count = len(self._workers) + 1
        local, *shares = [{slot: arguments[slot] for slot in arguments if slot % count == n} for n in range(count)]
        setup, self._setup = self._setup, b""  # it goes ahead of the first request
        try:
            for worker, share in zip(self._workers, shares, strict=True):
                _send(worker.stdin, setup + pickle.dumps((method, share)))
            results = self._local.call(method, local)
            for worker in self._workers:
                if isinstance(reply := pickle.load(worker.stdout), UserError):
                    raise reply
                results |= reply
        except (EOFError, ConnectionError, pickle.UnpicklingError) as error:
            raise UserError(
                "A simulator process died, with the error above or else for lack of memory. Try eval.processes=1."
            ) from error
        return results


class _Simulators:
    """The slots of one process."""

    def __init__(self, make_env: Callable[[], Environment], obs_steps: Mapping[str, range]) -> None:
        self._envs: dict[int, Environment] = defaultdict(make_env)
        self._obs_steps = obs_steps

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        return {slot: getattr(self, method)(self._envs[slot], argument) for slot, argument in arguments.items()}

    def reset(self, env: Environment, seed: int) -> dict[str, np.ndarray]:
        env.reset(seed)
        return env.observe(self._obs_steps)

    def step(self, env: Environment, actions: np.ndarray) -> Transitions:
        outcomes, observations = [], []
        for number, action in enumerate(actions, start=1):
            outcomes.append(env.step(action))
            if outcomes[-1].done:
                break
            keys = [key for key, steps in self._obs_steps.items() if len(actions) - number in steps]
            observations.append(env.observe(keys) if keys else {})
        return Transitions(outcomes, observations)

    def close(self) -> None:
        while self._envs:
            close_env(self._envs.popitem()[1])


def run_worker(requests: IO[bytes], replies: IO[bytes]) -> None:
    with suppress(EOFError, ConnectionError):  # the parent has gone
        simulators, spec = pickle.load(requests)
        if spec:
            from diffpolicy.envs.gym.registry import register_spec

            register_spec(spec)
        while True:
            try:
                reply = simulators.call(*pickle.load(requests))
            except UserError as error:
                reply = error
            _send(replies, cloudpickle.dumps(reply))


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(message)
    pipe.flush()
