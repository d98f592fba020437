"""Rollouts from a user's own script, which has no main guard and registers its own simulators."""

import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest

from diffpolicy.envs import Outcome
from diffpolicy.envs.pool import EnvPool
from diffpolicy.registry import ENVS

SCRIPT = """
from __future__ import annotations

import os, sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import gymnasium
import numpy as np
from pydantic import PositiveInt

from diffpolicy.envs import Outcome
from diffpolicy.envs.pool import EnvPool
from diffpolicy.registry import ENVS

print("started")


def whereabouts():
    assert "torch" not in sys.modules
    print("a simulator may print")
    return np.array([os.getpid()], np.float32)


@ENVS.register("own")
class Own:
    def __init__(self, size: PositiveInt = 1): ...
    def reset(self, seed): ...
    def step(self, action): return Outcome(1.0, True, False)
    def observe(self, keys): return {"state": whereabouts()}


class OwnGym(gymnasium.Env):
    action_space = observation_space = gymnasium.spaces.Box(0, 1e9, (1,))
    def reset(self, *, seed=None, options=None): return whereabouts(), {}
    def step(self, action): return whereabouts(), 0, False, False, {"success": True}


gymnasium.register("ByClass-v0", OwnGym, max_episode_steps=3)
gymnasium.register("ByName-v0", "__main__:OwnGym", max_episode_steps=3)


def roll_out(env):
    with closing(EnvPool(env, {"state": range(1)}, processes=2)) as pool:
        first = pool.reset({0: 0, 1: 1})
        assert first[0]["state"] == os.getpid() != first[1]["state"]
        assert pool.step({1: np.zeros((1, 1))})[1].outcomes[0].success


roll_out({"name": "own"})
roll_out({"name": "gymnasium", "id": "ByClass-v0"})
ThreadPoolExecutor().submit(roll_out, {"name": "gymnasium", "id": "ByName-v0"}).result()
"""


def test_workers_know_a_scripts_simulators_and_do_not_run_it_again(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert (result.stdout + result.stderr).count("started") == 1


@pytest.mark.parametrize("processes", [1, 2])
def test_a_simulator_that_cannot_be_sent_runs_in_this_process(monkeypatch, capsys, processes):
    class Locked:
        lock = threading.Lock()

        def __init__(self): ...
        def reset(self, seed): ...
        def observe(self, keys): ...
        def step(self, action):
            return Outcome(1.0, True, True)

    monkeypatch.setitem(ENVS._factories, "locked", Locked)
    with closing(EnvPool({"name": "locked"}, {}, processes)) as pool:
        pool.reset({1: 0})
        assert pool.step({1: np.zeros((2, 1))})[1].outcomes == [(1.0, True, True)]
    assert ("in one process" in capsys.readouterr().out) == (processes > 1)
