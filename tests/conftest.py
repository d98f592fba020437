import logging
import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads, and for every process that a test starts
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

import pytest

from diffpolicy.cli.main import main
from tests.helpers import TINY, robot_data, write_zarr


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _messages_are_printed(request, monkeypatch):
    """As in a program that has not configured logging. pytest has, and would take them."""
    monkeypatch.setattr(logging.getLogger("diffpolicy"), "propagate", "caplog" in request.fixturenames)


@pytest.fixture(autouse=True)
def _plots_only_where_looked_at(request, monkeypatch):
    """Drawing them is most of a tiny run's time."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("diffpolicy.training.loop.draw_curves", lambda *arguments: None)
        monkeypatch.setattr("diffpolicy.evaluation.offline.report.draw_report", lambda *arguments: None)


@pytest.fixture(scope="session")
def robot(tmp_path_factory):
    """A dataset of three episodes, with joints and a camera."""
    return write_zarr(tmp_path_factory.mktemp("robot") / "robot.zarr", robot_data(), [8, 14, 20])


@pytest.fixture(scope="session")
def pusht(tmp_path_factory):
    """Three scripted Push-T episodes, with images."""
    path = tmp_path_factory.mktemp("pusht") / "pusht.zarr"
    assert main(["demos", "--episodes", "3", "--images", "--output", str(path)]) == 0
    return path


@pytest.fixture
def train(robot, tmp_path):
    """Trains a tiny policy through the command line, and returns its run folder."""

    def run(*overrides, name="run"):
        assert main(["train", "task=custom", f"data.path={robot}", f"run_dir={name}", *TINY, *overrides]) == 0
        return tmp_path / name

    return run


@pytest.fixture
def refused(capsys):
    """Runs a command that must be refused in a few lines, and returns them."""

    def run(*arguments):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) != 0
        message = capsys.readouterr().err
        assert 0 < len(message.splitlines()) <= 8
        assert "Traceback" not in message
        return message

    return run
