import json
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from diffpolicy.cli.main import main
from diffpolicy.training.metrics import read_metrics


def offline_run(run_dir):
    """The id and the logged steps in the client's own file."""
    (path,) = run_dir.glob("wandb/offline-run-*/run-*.wandb")
    steps = re.findall(rb"\x05_step\x82\x01.(\d+)", path.read_bytes(), re.DOTALL)
    return path.stem, sorted({json.loads(step) for step in steps})


def test_wandb_keeps_its_run_across_a_resume_and_gets_videos(train, pusht, monkeypatch, tmp_path):
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / folder))
    task = ["task=pusht_state", f"data.path={pusht}", "eval.episodes=1", "env.max_steps=8"]
    run_dir = train(
        *task, "logger=wandb", "logger.mode=offline", "train.steps=6", "train.stop_at=4", "train.log_every=1"
    )
    run_id, steps = offline_run(run_dir)
    assert steps == [1, 2, 3, 4]
    shutil.rmtree(run_dir / "wandb")
    assert main(["train", f"resume={run_dir}"]) == 0
    assert offline_run(run_dir) == (run_id, [5, 6])
    assert list(run_dir.glob("wandb/offline-run-*/files/media/videos/*.mp4"))


def test_tensorboard_gets_what_the_local_log_has(train):
    run_dir = train("train.log_every=1", "train.steps=3", "train.stop_at=1")
    assert main(["train", f"resume={run_dir}", "logger=tensorboard"]) == 0
    events = EventAccumulator(str(run_dir / "tensorboard")).Reload().Scalars("loss")
    expected = {record["step"]: record["loss"] for record in read_metrics(run_dir)[1:]}
    assert {event.step: event.value for event in events} == pytest.approx(expected)
