"""Real trainer processes, forked from a server that has already imported torch."""

import multiprocessing
import os
import socket
import sys
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from diffpolicy.cli.main import main
from diffpolicy.training.metrics import read_metrics
from tests.helpers import TINY

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="forks, and sends POSIX signals")
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PRELOADED = [
    *("diffpolicy.cli.train", "tests.helpers", "diffusers.schedulers.scheduling_ddim"),
    *("torch._dynamo", "torch.distributed.run", "matplotlib.backends.backend_agg", "huggingface_hub.hf_api"),
]
RANKS = ("RANK", "LOCAL_RANK")
_numbers = count()


class Command:
    """`diffpolicy train` in a process of its own, which first calls `prepare`."""

    def __init__(self, arguments, prepare=None, environment=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.log = Path(f"output_{next(_numbers)}.txt").absolute()
        variables = dict(os.environ) | (environment or {})
        self.process = context.Process(target=_run, args=([*map(str, arguments)], prepare, variables, self.log))
        self.process.start()

    def finish(self):
        """The exit code and the output."""
        self.process.join(180)
        assert self.process.exitcode is not None, f"It hangs:\n{self.log.read_text()}"
        return self.process.exitcode, self.log.read_text()

    def wait_for_step(self, run_dir, step):
        deadline = time.monotonic() + 180
        while not any(record["step"] >= step for record in read_metrics(run_dir)):
            assert self.process.is_alive() and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)


@contextmanager
def started(arguments, prepare=None, processes=1, environment=None):
    """Yield a command for each rank, told of the others as torchrun would tell it."""
    shared = LOOPBACK | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(processes)} | (environment or {})
    commands = [Command(arguments, prepare, shared | dict.fromkeys(RANKS, str(n))) for n in range(processes)]
    try:
        yield commands
    finally:
        for command in commands:
            command.process.kill()
            command.process.join()


def run(arguments, prepare=None, processes=1, environment=None, code=0):
    """The output of each rank, which must end with `code` and without a traceback."""
    with started(arguments, prepare, processes, environment) as commands:
        codes, outputs = zip(*(command.finish() for command in commands), strict=True)
    assert set(codes) == {code} and "Traceback" not in "".join(outputs), (codes, "\n".join(outputs))
    return outputs


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (action(*args, **kwargs), original(*args, **kwargs))[1])


def command(data, *options, name="run"):
    return ["task=custom", f"data.path={data}", f"run_dir={name}", *TINY, *options]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _run(arguments, prepare, environment, log):
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    sys.exit(main(["train", *arguments]))
