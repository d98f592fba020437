"""The benchmark suite, at a tiny size."""

import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from diffpolicy import UserError
from diffpolicy.cli.main import main
from tests.helpers import ROOT, TINY, write_zarr


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return import_module("suite")


def rows_of(path):
    lines = Path(path).read_text().splitlines()[2:-2]
    return {cells[0]: cells[1:] for cells in (line.strip("| ").split(" | ") for line in lines)}


def test_every_row_is_a_valid_run(suite):
    options = suite.parse(["--pusht", "a", "--kitchen", "b", "--seeds", "0", "--tasks", "reach-v3"])
    for name, row in suite.ROWS.items():
        suite.check(*suite.jobs_of(name, options))
        assert main(["eval", *row.evaluation.split(), "--cfg"]) == 0


def test_it_resumes_what_was_interrupted_and_keeps_what_has_finished(suite, pusht, monkeypatch):
    command = ["pusht_state", "--pusht", str(pusht), "--seeds", "1", "--episodes", "2", "--output", "out"]
    command += ["--set", *TINY, "env.max_steps=3"]
    train, cost_file = suite.train, Path("out/pusht_state/seed_1.json")
    monkeypatch.setattr(suite, "train", lambda overrides: train(overrides.adding({"train.stop_at": 1})))
    with pytest.raises(UserError, match="stopped before its end"):
        suite.main(command)
    assert rows_of("out/results.md") == {}
    first = json.loads(cost_file.read_text())

    monkeypatch.setattr(suite, "train", train)
    suite.main(command)
    assert json.loads(cost_file.read_text())["cpu_seconds"] > first["cpu_seconds"] > 0
    assert rows_of("out/results.md")["Push-T, state"][2:4] == ["1", "2"]
    assert not list(Path("out").rglob("rollouts"))

    monkeypatch.setattr(suite, "train", None)
    suite.main(["--development", *command])
    results = [json.loads(path.read_text()) for path in sorted(Path("out").rglob("results.json"))]
    assert [each["episodes"][0]["seed"] for each in results] == [100_000, 200_000]
    monkeypatch.setattr(suite, "evaluate", None)
    suite.main(command)
    with pytest.raises(UserError, match="has other settings"):
        suite.main([*command, "optimizer.lr=0.1"])


def test_the_table_averages_tasks_over_the_seeds_that_have_them_all(suite):
    arguments = ["--table", "--tasks", "a", "b", "--output", "out"]
    options = suite.parse(arguments)
    for (task, seed), rate in {("a", 0): 0.2, ("b", 0): 0.4, ("a", 1): 0.6, ("b", 1): 0.8, ("a", 2): 1.0}.items():
        job = suite.Job("metaworld_cloud", task, seed, options)
        suite.write_json(job.results_file, {"success_rate": rate, "score": rate})
        suite.write_json(job.cost_file, {"overrides": [], "cpu_seconds": 120, "wall_seconds": 60 + seed, "threads": 2})
    suite.main(arguments)
    rows = {label.partition(": ")[2]: cells for label, cells in rows_of("out/results.md").items()}
    assert rows["a"][0] == "60.0% (20.0% to 100.0%)"
    mean = ["50.0% (30.0% to 70.0%)", "0.500 (0.300 to 0.700)", "0, 1", "50", "1.0 min, 2.0 min, 2"]
    assert rows["mean of 2 tasks"] == mean


def test_blind_replay_needs_data_and_no_training(suite):
    pytest.importorskip("gymnasium_robotics")
    with pytest.raises(UserError, match="needs --kitchen PATH"):
        suite.main(["replay_displaced"])
    data = write_zarr("k.zarr", {"state": np.zeros((6, 30)), "action": np.zeros((6, 9))}, [2, 6])
    suite.main(["replay_displaced", "--kitchen", data, "--episodes", "3", "--output", "out"])
    assert rows_of("out/results.md") == {"Kitchen, arm displaced, blind replay": ["0.0%", "0.000", "", "3", "none"]}
