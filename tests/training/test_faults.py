"""Kills, full disks, damaged files and lost servers, none of which may cost a saved step."""

import json
import os
import shutil
import signal
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
import yaml

from diffpolicy.cli.main import main
from diffpolicy.config import stored
from diffpolicy.data.windows import Windows
from diffpolicy.envs.pool import EnvPool
from diffpolicy.policy.io.storage import list_checkpoints
from diffpolicy.training import checkpoints
from diffpolicy.training.ema import Ema
from diffpolicy.training.loggers import Logger
from diffpolicy.training.metrics import MetricsLog
from diffpolicy.training.optimizer import Optimizer
from tests.helpers import assert_same_checkpoint, robot_data, write_zarr
from tests.training.processes import before, command, free_port, needs_posix, run

STEPS = [
    *("train.steps=6", "train.log_every=1", "checkpoint.every=2"),
    *("data.obs_keys=[joints]", "data.val_fraction=0", "denoiser.down_dims=[16]"),
]


@pytest.fixture(scope="module")
def unbroken(robot, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unbroken") / "run"
    assert main(["train", *command(robot, *STEPS, name=run_dir)]) == 0
    return run_dir


def assert_ends_as(unbroken, run_dir):
    assert_same_checkpoint(run_dir, unbroken)
    logs = [(folder / "metrics.jsonl").read_text().splitlines() for folder in (run_dir, unbroken)]
    ours, theirs = ([json.loads(line) | {"seconds": 0} for line in log] for log in logs)
    assert ours == theirs
    assert not list(run_dir.rglob(".partial-*"))


def signal_at(owner, name, call, number=9):
    calls = count(1)
    before(owner, name, lambda *_, **__: next(calls) == call and os.kill(os.getpid(), number))


def kill_at(moment):
    {
        "before the config": partial(signal_at, stored, "write_text", 1),
        "before any checkpoint": partial(signal_at, Ema, "update", 2),
        "within a save": partial(signal_at, checkpoints, "write_tensors", 2),
        "between saving and logging": partial(signal_at, MetricsLog, "add", 2),
        "within pruning": partial(signal_at, checkpoints, "remove_folder", 1),
    }[moment]()


@needs_posix
def test_a_requeued_job_survives_kills_at_the_worst_moments(robot, unbroken, tmp_path, monkeypatch):
    arguments = [argument for argument in command(robot, *STEPS) if argument != "run_dir=run"]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    moments = ["before the config", "before any checkpoint", "within a save", "between saving and logging"]
    for restarts, moment in enumerate([*moments, "within pruning"], start=1):
        run(arguments, partial(kill_at, moment), code=-signal.SIGKILL)
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    assert main(["train", *arguments]) == 0
    (run_dir,) = (tmp_path / "outputs").iterdir()
    assert_ends_as(unbroken, run_dir)
    assert sorted(path.name for path in (run_dir / "checkpoints").iterdir()) == ["step_00000004", "step_00000006"]


def test_only_a_restart_of_the_same_job_and_command_continues_a_run(robot, refused, monkeypatch):
    arguments = ["train", *command(robot, *STEPS, "train.steps=1")]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert main(arguments) == 0
    assert "already holds a run" in refused(*arguments)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "already holds a run" in refused(*arguments, "seed=1")
    assert main(arguments) == 0
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert "already holds a run" in refused(*arguments)


def test_resume_and_run_dir_together_begin_or_continue(robot, unbroken, tmp_path, refused):
    assert "not a run folder" in refused("train", "resume=run")
    repeated = ["resume=run", "train.noise_draws=auto", "data.action_keys=null", "+data.aliases.first=joints"]
    for stop in ("3", "null"):
        assert main(["train", *command(robot, *STEPS, *repeated, f"train.stop_at={stop}")]) == 0
    assert_ends_as(unbroken, tmp_path / "run")


@needs_posix
def test_a_signal_with_its_own_handler_reaches_it_after_a_save(robot, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(Optimizer, "backward", Optimizer.backward)  # so that it is put back
    signal_at(Optimizer, "backward", 3, signal.SIGUSR2)
    previous = signal.signal(signal.SIGUSR2, lambda *_: saved.extend(list_checkpoints(Path("run"))))
    try:
        assert main(["train", *command(robot, *STEPS)]) == 0
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert saved == [2, 3]


def limit_files(size):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@needs_posix
def test_a_full_disk_stops_the_run_with_its_checkpoint_intact(train, unbroken):
    run_dir = train(*STEPS, "train.stop_at=2")
    (output,) = run(["resume=run"], partial(limit_files, 60_000), code=2)
    assert "Cannot save run/checkpoints/step_00000004" in output
    assert "resume=run" in output
    assert main(["train", "resume=run"]) == 0
    assert_ends_as(unbroken, run_dir)


@pytest.mark.parametrize("name", checkpoints.FILES)
def test_a_damaged_newest_checkpoint_is_set_aside_for_the_one_before(unbroken, tmp_path, capsys, name):
    run_dir = shutil.copytree(unbroken, tmp_path / "run")
    damaged = run_dir / "checkpoints/step_00000006" / name
    damaged.write_bytes(remains := damaged.read_bytes()[:-9])
    assert main(["train", "resume=run"]) == 0
    assert f"{name} is cut short or damaged. Falling back to run/checkpoints/step_00000004" in capsys.readouterr().out
    assert (run_dir / "checkpoints/damaged_step_00000006" / name).read_bytes() == remains
    assert_ends_as(unbroken, run_dir)


def test_a_run_with_no_whole_checkpoint_is_refused_and_left_alone(unbroken, tmp_path, refused):
    run_dir = shutil.copytree(unbroken, tmp_path / "run")
    for path in run_dir.glob("checkpoints/*/state/optimizer.safetensors"):
        path.unlink()
    files = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    assert "No checkpoint is whole" in refused("train", "resume=run")
    assert files == {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}


def test_weights_that_overflow_are_never_saved(robot, refused, monkeypatch):
    step = Optimizer.step

    def overflow(optimizer, number):
        step(optimizer, number)
        optimizer._parameters[0].data.mul_(torch.inf if number == 4 else 1)

    monkeypatch.setattr(Optimizer, "step", overflow)
    assert "Step 4 left weights that are not finite" in refused("train", *command(robot, *STEPS))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_00000002"]


def test_a_loader_thread_that_fails_stops_the_run(train, unbroken, refused, monkeypatch):
    run_dir, batch, calls = train(*STEPS, "train.stop_at=2"), Windows.batch, count()

    def failing(*arguments):
        if next(calls) == 3:
            raise OSError(5, "Input/output error", "frames.bin")
        return batch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Windows, "batch", failing)
        assert "frames.bin" in refused("train", "resume=run", "data.workers=2")
    assert main(["train", "resume=run"]) == 0
    assert_ends_as(unbroken, run_dir)


def test_a_dead_rollout_worker_costs_no_step(pusht, refused, monkeypatch):
    step = EnvPool.step
    options = ["task=pusht_state", "eval.episodes=2", "eval.processes=2", "env.max_steps=8", "eval.videos=0"]
    with monkeypatch.context() as patch:
        patch.setattr(EnvPool, "step", lambda pool, actions: (pool._workers[0].kill(), step(pool, actions))[1])
        assert "simulator process died" in refused("train", *command(pusht, *options))
    assert main(["train", "resume=run", "eval.processes=1"]) == 0
    assert "score" in json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])


@needs_posix
def test_an_unreachable_wandb_leaves_the_run_logging_offline(robot, unbroken, tmp_path):
    environment = {"WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}", "WANDB_API_KEY": "0" * 40}
    environment |= {f"WANDB_{folder}_DIR": str(tmp_path / folder) for folder in ("CONFIG", "CACHE", "DATA")}
    environment |= {"WANDB_INIT_TIMEOUT": "2", "WANDB_MODE": "online"}
    (output,) = run(command(robot, *STEPS, "logger=wandb"), environment=environment)
    assert "this run logs offline" in output
    assert list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert_ends_as(unbroken, tmp_path / "run")


def test_a_dashboard_that_fails_later_does_not_stop_training(train, unbroken, monkeypatch, capsys):
    monkeypatch.setattr(Logger, "log", lambda _, record, videos: 1 / (record["step"] - 3))
    assert_ends_as(unbroken, train(*STEPS))
    assert capsys.readouterr().out.count("failed and gets no more") == 1


@pytest.mark.parametrize(
    ("frames", "key", "named"),
    [
        (20, "action", "the values of the actions differ"),
        (20, "joints", "'joints' differ"),
        (21, "action", "now has 21"),
    ],
)
def test_a_resume_says_how_its_data_differs(unbroken, tmp_path, refused, frames, key, named):
    data = robot_data(frames)
    data[key][3] += 1
    other = write_zarr(tmp_path / "other.zarr", data, [8, 14, frames])
    assert named in refused("train", f"resume={shutil.copytree(unbroken, 'run')}", f"data.path={other}")


def test_a_resume_says_how_an_edited_model_differs(unbroken, refused):
    path = shutil.copytree(unbroken, Path("run")) / "config.yaml"
    config = yaml.safe_load(path.read_text())
    config["process"]["num_train_timesteps"] = 50
    path.write_text(yaml.safe_dump(config))
    assert "process.num_train_timesteps was 100 and is now 50" in refused("train", "resume=run")


@pytest.mark.parametrize("change", [{"stdp": 6}, {"step": 7}, {"seconds": "soon"}])
def test_an_altered_record_of_progress_is_named(unbroken, refused, change):
    path = shutil.copytree(unbroken, Path("run")) / "checkpoints/step_00000006/state/progress.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert "progress.json is damaged" in refused("train", "resume=run")
