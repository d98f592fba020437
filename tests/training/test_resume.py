import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import yaml
from safetensors.torch import load_file

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.config.stored import read_config
from diffpolicy.policy import Policy
from diffpolicy.training import checkpoints, run_folder
from diffpolicy.training.metrics import read_metrics
from tests.helpers import (
    ROOT,
    TINY,
    assert_same_checkpoint,
    needs_cuda,
    newest_checkpoint,
    random_obs,
    robot_data,
    run_script,
    write_zarr,
)

TWELVE_STEPS = ["train.steps=12", "optimizer.warmup_steps=3", "train.log_every=2", "data.val_fraction=0"]


def untimed_log(run_dir):
    return [record | {"seconds": None} for record in read_metrics(run_dir)]


def saved_steps(run_dir):
    return sorted(int(path.name.removeprefix("step_")) for path in (run_dir / "checkpoints").iterdir())


@pytest.mark.parametrize(
    "options",
    [
        ["data.obs_keys=[joints]", "optimizer.name=adamw"],
        ["data.workers=2", "image.crop=[12,16]", "image.shift=2", "train.noise_draws=2"],
    ],
    ids=["state", "images"],
)
def test_a_run_resumed_in_a_new_process_is_bit_identical(train, options):
    unbroken = train(*TWELVE_STEPS, *options, "data.workers=0", name="unbroken")
    stopped = train(*TWELVE_STEPS, *options, "train.stop_at=7")
    assert saved_steps(stopped) == [7]
    run_script("train.py", f"resume={stopped}")
    assert_same_checkpoint(stopped, unbroken)
    assert untimed_log(stopped) == untimed_log(unbroken)


def test_transforms_resume_exactly_and_evaluation_does_not_disturb_training(train, pusht):
    options = ["task=pusht_state", "recipe=best", f"data.path={pusht}", "train.steps=6"]
    unbroken = train(*options, name="unbroken")
    stopped = train(*options, "train.stop_at=3", "eval.every=2", "eval.episodes=1", "env.max_steps=9", "eval.videos=0")
    assert main(["train", f"resume={stopped}"]) == 0
    assert_same_checkpoint(stopped, unbroken)


def test_the_seed_matters(train):
    with pytest.raises(AssertionError, match="not equal"):
        assert_same_checkpoint(train(), train("seed=1", name="other"))


def test_a_moved_run_can_be_extended_and_a_torn_log_is_mended(train, tmp_path):
    moved = train().rename(tmp_path / "moved")
    with (moved / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3, "loss": 9}\n{"step": 4, "lo')
    assert main(["train", f"resume={moved}", "train.steps=4"]) == 0
    assert [json.loads(line)["step"] for line in (moved / "metrics.jsonl").read_text().splitlines()] == [1, 2, 4]
    assert yaml.safe_load((moved / "config.yaml").read_text())["train"]["steps"] == 4


def test_an_evaluation_that_was_cut_short_is_made_up(train):
    run_dir = train()
    expected = read_metrics(run_dir)
    (run_dir / "metrics.jsonl").write_text(json.dumps(expected[0]) + "\n")
    assert main(["train", f"resume={run_dir}"]) == 0
    assert read_metrics(run_dir) == expected


def test_a_resume_refuses_other_settings_and_changes_nothing(train, refused):
    run_dir = train()
    config = (run_dir / "config.yaml").read_text()
    for override, named in [
        ("policy.horizon=12", "policy.horizon is 16"),
        ("denoiser=mlp", "denoiser is auto"),
        ("train.steps=1", "past train.steps=1"),
        ("train.stesp=9", "Did you mean 'train.steps'"),
    ]:
        assert named in refused("train", f"resume={run_dir}", override)
        assert (run_dir / "config.yaml").read_text() == config


def test_the_first_command_may_be_repeated_with_resume(train):
    train("train.stop_at=1")
    assert saved_steps(train("resume=run")) == [1, 2]


@pytest.mark.parametrize("key", ["joints", "wrist.rgb"])
def test_a_resume_notices_changed_data(train, refused, tmp_path, key):
    data = robot_data()
    data[key] += 1
    other = write_zarr(tmp_path / "other.zarr", data, [8, 14, 20])
    assert "changed" in refused("train", f"resume={train('train.stop_at=1')}", f"data.path={other}")


def test_a_resume_without_its_checkpoints_does_not_start_over(train, refused):
    run_dir = train()
    shutil.rmtree(run_dir / "checkpoints")
    assert "checkpoints are gone" in refused("train", f"resume={run_dir}")


def test_two_trainers_cannot_share_a_folder(train, refused):
    run_dir = train("train.stop_at=1")
    with run_folder.locked(run_dir):
        assert "Another trainer" in refused("train", f"resume={run_dir}")


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_resume(robot, train, tmp_path, number):
    options = ["train.steps=100000", "train.log_every=1", "data.obs_keys=[joints]"]
    command = [sys.executable, ROOT / "train.py", "task=custom", f"data.path={robot}", "run_dir=a run", *TINY, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        while len(read_metrics(tmp_path / "a run")) < 2 and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number
    assert "resume='a run'" in output
    assert "Traceback" not in output
    assert_same_checkpoint(tmp_path / "a run", train(*options, f"train.stop_at={saved_steps(tmp_path / 'a run')[-1]}"))


def test_a_nan_loss_stops_the_run_and_spares_the_checkpoint(robot, refused, monkeypatch, tmp_path):
    loss, factors = Policy.compute_loss, iter([1, 1, 1, 1, torch.nan])
    monkeypatch.setattr(Policy, "compute_loss", lambda *arguments: loss(*arguments) * next(factors))
    options = [*TINY, "train.steps=9", "checkpoint.every=2"]
    assert "At step 5 the loss is nan" in refused("train", "task=custom", f"data.path={robot}", "run_dir=run", *options)
    assert saved_steps(tmp_path / "run") == [2, 4]
    assert all(parameter.isfinite().all() for parameter in diffpolicy.load("run").parameters())


def test_a_failed_save_leaves_no_partial_checkpoint(train, refused, monkeypatch):
    def full_disk(path, tensors):
        raise OSError(28, "No space left on device")

    run_dir = train("train.stop_at=1", "checkpoint.keep_last=1")
    monkeypatch.setattr(checkpoints, "write_tensors", full_disk)
    assert "No space left" in refused("train", f"resume={run_dir}")
    assert saved_steps(run_dir) == [1]


def test_the_newest_and_the_best_checkpoints_are_kept(tmp_path):
    for step in range(1, 7):
        (tmp_path / "checkpoints" / checkpoints.step_name(step)).mkdir(parents=True)
    checkpoints.Checkpoints(tmp_path, keep_last=2, keep_best=2).prune({1: 0.9, 2: 0.1, 3: 0.8, 6: 0.5})
    assert saved_steps(tmp_path) == [1, 3, 5, 6]


def test_averaged_batch_norm_statistics_follow_the_live_ones(train):
    checkpoint = newest_checkpoint(
        train(
            "encoder=resnet18", "image.resize=[33,33]", "encoder.norm=batch", "optimizer.name=adamw", "train.steps=10"
        )
    )
    averaged, live = (load_file(checkpoint / part / "model.safetensors") for part in ("policy", "state"))
    name = "encoder.camera_encoders.0.backbone.bn1.running_var"
    assert torch.equal(averaged[name], live[name])
    assert (averaged[name] != 1).all()


@needs_cuda
def test_a_run_moves_between_cuda_and_the_cpu(train):
    run_dir = train("device=cuda", "train.steps=6", "train.stop_at=2")
    assert main(["train", f"resume={run_dir}", "train.stop_at=4"]) == 0  # fails if the moments stay on the CPU
    assert main(["train", f"resume={run_dir}", "device=cpu"]) == 0
    on_gpu, on_cpu = diffpolicy.load(run_dir, "cuda"), diffpolicy.load(run_dir, "cpu")
    obs = random_obs(on_cpu, 2, on_cpu.n_obs_steps)
    assert on_gpu.predict(obs, seed=0) == pytest.approx(on_cpu.predict(obs, seed=0), abs=0.05)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_tracks_float32_and_resumes_exactly(train, precision):
    options = ["data.obs_keys=[joints]", "train.steps=4", "train.log_every=1", "denoiser.down_dims=[16]"]
    full = train(*options, name="full")
    unbroken = train(*options, f"train.precision={precision}", name="unbroken")
    losses = [[record["loss"] for record in read_metrics(run_dir)] for run_dir in (full, unbroken)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)
    train(*options, f"train.precision={precision}", "train.stop_at=2")
    assert_same_checkpoint(train(*options, "resume=run"), unbroken)


def test_compiled_networks_train_and_save_under_their_own_names(train):
    with torch.compiler.set_stance(force_backend="eager"):
        compiled = train("train.compile=true", "denoiser.down_dims=[8]", "train.steps=1")
    plain = train("denoiser.down_dims=[8]", "train.steps=1", name="plain")
    assert read_metrics(compiled)[0]["loss"] == pytest.approx(read_metrics(plain)[0]["loss"], rel=1e-4)
    assert diffpolicy.load(compiled).state_dict().keys() == diffpolicy.load(plain).state_dict().keys()


def test_a_resume_can_leave_compiling_to_be_chosen(train):
    run_dir = train("train.compile=false", "train.stop_at=1")
    train("resume=run", "train.compile=auto")
    assert read_config(run_dir)["train"]["compile"] == "auto"
