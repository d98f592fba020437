"""The benchmark suite, at a tiny size."""

import json
import shutil
from importlib import import_module
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest

from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.registry import ENVS
from tests.helpers import ROOT, TINY, run_script, write_zarr

SHORT = ["--seeds", "1", "--episodes", "2", "--jobs", "1", "--output", "out", "--set", *TINY, "+env.max_steps=3"]


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return import_module("suite")


@pytest.fixture
def in_process(suite, monkeypatch):
    """Spares each job a process and its imports. Returns the folders of the jobs that ran."""
    work, ran = import_module("benchmark_suite.worker").work, []
    monkeypatch.setattr("benchmark_suite.scheduler._run", lambda folder: ran.append(folder) or work(folder))
    return ran


def rows_of(path):
    header, _, *lines = [line[2:-2].split(" | ") for line in Path(path).read_text().splitlines() if line[:1] == "|"]
    return {cells[0].partition(", with `")[0]: dict(zip(header, cells, strict=True)) for cells in lines}


def read(path):
    return json.loads(Path(path).read_text())


def test_every_row_composes_and_the_quick_set_has_every_family(suite):
    datasets = [word for name in suite.DATASETS for word in (f"--{name.replace('_', '-')}", ".")]
    jobs = suite.chosen_jobs(suite.parse([*datasets, "--seeds", "0", "--tasks", "reach-v3"]))
    assert {job.record.row for job in jobs if job.record.command in ("eval", "replay")} == suite.ROWS.keys()
    for job in jobs:  # what an evaluation changes is only checked once there is a policy
        settings = job.record.settings
        changed = {key.split(".")[1] for key in settings if key.startswith("eval: env.") and settings[key] is not None}
        assert changed <= {key.split(".")[1] for key in settings if key.startswith("train: env.")} | {"stop_on_success"}
    assert {suite.ROWS[name].family for name in suite.SETS["quick"].rows} == set(suite.FAMILIES)


def test_the_command_shares_a_training_and_survives_a_failed_row():
    random = np.random.default_rng(0)
    without_images = {"state": random.uniform(0, 500, (40, 5)), "action": random.uniform(0, 500, (40, 2))}
    write_zarr("found/pusht/pusht_cchi_v7_replay.zarr", without_images, [20, 40])
    with pytest.raises(AssertionError, match=r"These failed: out/pusht_image/seed_1\. "):
        run_script("scripts/suite.py", "pusht_image", "latency_rtc", "--datasets", "found", *SHORT)
    assert "Error" in Path("out/pusht_image/seed_1/log.txt").read_text()
    assert read("out/latency_rtc/seed_1/100000_to_100001/results.json")["latency"] == 3
    assert Path("out/best_state/seed_1/run/checkpoints").is_dir()
    (row,) = rows_of("out/results.md").values()
    assert (row["Success (95% interval)"], row["Training seeds"], row["Episodes"]) == ("0.0% (0.0 to 65.8)", "1", "2")


def test_it_resumes_keeps_what_has_finished_and_refuses_other_settings(suite, pusht, in_process, monkeypatch):
    command, folder = ["pusht_state", "--pusht", str(pusht), *SHORT], Path("out/pusht_state/seed_1")
    with monkeypatch.context() as patch:
        patch.setattr("benchmark_suite.worker.main", lambda arguments: main([*arguments, "train.stop_at=1"]) or 130)
        with pytest.raises(UserError, match="Repeat the command"):
            suite.main(command)
    assert rows_of("out/results.md") == {}
    first = read(folder / "job.json")

    suite.main(command)
    assert read(folder / "job.json")["cpu_seconds"] > first["cpu_seconds"] > 0
    assert (folder / "run/checkpoints/step_00000002").is_dir()
    assert not list(folder.rglob("rollouts"))
    suite.main(["--development", *command])
    suite.main(command)
    assert in_process == [folder, folder, folder / "100000_to_100001", folder / "200000_to_200001"]
    assert read(folder / "200000_to_200001/results.json")["episodes"][0]["seed"] == 200_000

    with pytest.raises(UserError, match=r"other settings \(train: optimizer.lr was"):
        suite.main([*command, "optimizer.lr=0.1"])
    monkeypatch.setattr(suite.ROWS["pusht_state"], "evaluate", "eval.latency=1")
    with pytest.raises(UserError, match=r"eval: eval\.latency was 0, and is now 1"):
        suite.main(command)


def test_jobs_run_side_by_side_and_each_after_its_training(suite, monkeypatch):
    both_running, ended = Barrier(2, timeout=60), []

    def run(folder):
        assert folder.name.startswith("seed_") or folder.parent in ended
        both_running.wait()
        ended.append(folder)
        return 0

    monkeypatch.setattr("benchmark_suite.scheduler._run", run)
    suite.main(["text", "--seeds", "0", "1", "--jobs", "2"])
    assert len(ended) == 4


def test_a_row_improves_the_policy_of_another(suite, pusht, in_process, monkeypatch):
    monkeypatch.setattr(suite.ROWS["improve_state"], "improve", "improve.episodes=2 improve.steps=1 eval.episodes=1")
    suite.main(["improve_state", "--pusht", str(pusht), *SHORT])
    assert Path("out/improve_state/seed_1/run/improvement.json").exists()
    (result,) = suite.read_results(Path("out"), 100_000)["improve_state"]
    assert "checkpoint=out/improve_state/seed_1/run" in result.record.arguments
    assert [record.command for record in result.learning] == ["train", "improve"]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [({"nearest": "state"}, [2, 0, 1]), ({"nearest": "state", "weights": [0]}, [0, 0, 0]), ({"first": 2}, [0, 1, 0])],
)
def test_replay_takes_the_nearest_demonstration_or_each_in_turn(suite, in_process, monkeypatch, choice, expected):
    env, starts, sent = ENVS.build({"name": "pusht"}), [], []
    for seed in (100_001, 100_002, 100_000):
        env.reset(seed)
        starts += [env.observe(["state"])["state"] + 0.01, np.zeros(5)]
    data = write_zarr("demos.zarr", {"state": starts, "action": np.arange(12.0).reshape(6, 2)}, [2, 4, 6])
    row = type(suite.ROWS["replay"])(
        title="Replay", family="pusht", dataset="pusht", train="task=pusht_state", replay=choice
    )
    monkeypatch.setitem(suite.ROWS, "replay", row)
    step = PushT.step
    monkeypatch.setattr(PushT, "step", lambda env, action: sent.append(action[0]) or step(env, action))
    suite.main(["replay", "--pusht", data, "--episodes", "3", "--output", "out"])
    assert sent == [4 * demo + column for demo in expected for column in (0, 2)]
    assert rows_of("out/results.md")["Replay"]["Training seeds"] == ""


def pretend(suite, arguments, successes):
    """Finishes the jobs of a command. `successes` has how many episodes succeed, by row, task and training seed."""
    for job in suite.unfinished(suite.chosen_jobs(suite.parse([*arguments, "--episodes", "10"]))):
        count = successes.get((job.record.row, job.record.task, job.record.seed))
        job.record.is_finished, job.record.cpu_seconds = count is not None, 120 if job.after is None else 30
        job.record.write(job.folder)
        episodes = [{"seed": 100_000 + n, "success": n < (count or 0), "score": 0.5} for n in range(10)]
        (job.folder / "results.json").write_text(json.dumps({"episodes": episodes}))


def test_the_table_averages_tasks_over_complete_seeds_and_compares_what_both_folders_have(suite):
    command = ["metaworld_cloud", "--tasks", "a", "b", "--seeds", "0", "1", "2", "--output"]
    counts = {("a", 0): 2, ("b", 0): 4, ("a", 1): 6, ("b", 1): 8, ("a", 2): 10}
    pretend(suite, [*command, "out"], {("metaworld_cloud", *key): count for key, count in counts.items()})
    pretend(suite, [*command, "other"], {("metaworld_cloud", "a", 2): 2})
    suite.main(["--table", "--output", "out", "--compare", "other"])
    rows = {label.partition(": ")[2]: list(row.values())[1:] for label, row in rows_of("out/results.md").items()}
    assert rows["a"][:2] == ["60.0% (31.3 to 83.2)", "20.0%, 100.0%"]
    assert rows["a"][-1].startswith("+80.0 (+50.0 to +100.0) from 20.0%, p = 0.0")
    assert rows["mean of 2 tasks"][:3] == ["50.0% (29.9 to 70.1)", "30.0%, 70.0%", "0.500"]
    assert rows["mean of 2 tasks"][5:] == ["0, 1", "10", "2.0", "0.5", ""]
    assert [label for label, row in rows.items() if "DP3" in row[4]] == ["mean of 2 tasks"]


def test_the_manual_gets_the_chosen_rows_with_their_replay_and_only_from_test_seeds(suite):
    page, command = Path(shutil.copy(suite.MANUAL, ".")), ["kitchen", "--kitchen", ".", "--output", "out"]
    pretend(suite, ["text", *command], {("kitchen", "", 0): 7, ("replay", "", 0): 9, ("text", "", 0): 1})
    command += ["--episodes", "10", "--table", "--manual", str(page)]
    with pytest.raises(UserError, match="test seeds"):
        suite.main([*command, "--development"])
    suite.main(command)
    before, table, after = page.read_text().replace(suite.END, suite.START).split(suite.START)
    assert [before, after] == suite.MANUAL.read_text().replace(suite.END, suite.START).split(suite.START)[::2]
    (line,) = table.strip().splitlines()[2:]
    assert line.startswith("| Kitchen, usual start | 70.0% (39.7 to 89.2) |  | 0.500 | 90% |")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay_displaced"], "needs --kitchen PATH"),
        (["kitchen", "--kitchen", "nowhere"], "nowhere does not exist"),
        (["kitchn"], "Did you mean 'kitchen'"),
        (["text", "--set", "train.stpes=1"], "train.stpes is not a setting"),
    ],
)
def test_mistakes_are_refused_before_any_job(suite, arguments, message):
    with pytest.raises(UserError, match=message):
        suite.main(arguments)
    assert not Path("outputs").exists()
