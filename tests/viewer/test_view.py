"""`view` and `serve --view`, by what their files hold."""

import json
import shutil
import signal
from collections import defaultdict
from io import BytesIO
from itertools import count
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.data.io.recorder import Recorder
from diffpolicy.evaluation.plans import attention, attention_pictures
from diffpolicy.policy.io.storage import find_policy
from diffpolicy.viewer import live, window
from diffpolicy_client import Client
from tests.deploy import arm
from tests.helpers import TINY
from tests.serving import serving

chunks = pytest.importorskip("rerun.chunk")
STEPS, HELD_OUT = 24, 2


def steps_of(seed):
    actions = arm.demonstration(seed, STEPS)[1]
    return [seen | {"action": action} for seen, action in zip(arm.observations(seed, STEPS), actions, strict=True)]


def record(folder, episodes):
    recorder = Recorder(Path(folder), 30, {"state": arm.JOINTS, "action": arm.JOINTS})
    for steps in episodes:
        recorder.add(steps)
    recorder.close()
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("view")
    demos = record(folder / "demos", map(steps_of, range(4)))
    settings = [f"data.val_episodes=[{HELD_OUT}]", "policy.n_action_steps=8", "policy.n_obs_steps=2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("diffpolicy.training.loop.draw_curves", lambda *arguments: None)
        patch.setattr("diffpolicy.evaluation.offline.report.draw_report", lambda *arguments: None)
        assert main(["train", "task=custom", f"data.path={demos}", "run_dir=run", *TINY, *arm.SMALL, *settings]) == 0
    return folder / "run"


def read(file):
    """Each recording's name -> entity -> step -> the numbers, text or picture there."""
    reader, recordings = chunks.RrdReader(file), {}
    for store in reader.recordings():
        name, entities = "", defaultdict(dict)
        for chunk in reader.stream(store=store):
            batch = chunk.to_record_batch()
            if "RecordingInfo:name" in batch.schema.names:
                ((name,),) = batch["RecordingInfo:name"].to_pylist()
            for column in {"Scalars:scalars", "TextDocument:text", "EncodedImage:blob"} & set(batch.schema.names):
                entities[chunk.entity_path] |= zip(batch["step"].to_pylist(), batch[column].to_pylist(), strict=True)
        recordings[name] = {entity: dict(sorted(rows.items())) for entity, rows in entities.items()}
    return recordings


def viewed(*arguments):
    assert main(["view", *map(str, arguments), "--output", "view.rrd"]) == 0
    return read("view.rrd")


def actions_in(recording, line):
    return np.stack([list(recording[f"/actions/{n}/{line}"].values()) for n in range(3)], axis=-1)


def test_a_run_shows_its_held_out_episode_with_the_plans_that_the_policy_makes_there(run):
    ((name, shown),) = viewed(run, "--compare", run).items()
    assert name == f"Episode {HELD_OUT}, held out"
    steps, policy = steps_of(HELD_OUT), diffpolicy.load(run)
    np.testing.assert_array_equal(actions_in(shown, "recorded")[:, 0], [step["action"] for step in steps])
    history = {key: np.array([[steps[0][key]] * 2]) for key in policy.spec.observations}
    for seed in range(2):
        np.testing.assert_allclose(actions_in(shown, "planned")[:8, seed], policy.predict(history, seed)[0], atol=1e-3)
    np.testing.assert_array_equal(actions_in(shown, "compared"), actions_in(shown, "planned"))
    assert len(actions_in(shown, "planned")) == len(shown["/cameras/0"]) == len(shown["/cameras/1"]) == STEPS
    assert list(shown["/attention/planned/1"]) == list(shown["/similar/1/1"]) == [0, 8, 16]
    assert not any(f"episode {HELD_OUT}" in text for (text,) in shown["/neighbours"].values())


def test_trials_show_their_failures_first_with_takeovers_alerts_and_the_training_frame_that_they_repeat(run):
    copied = [step | {"success": False, "intervention": n >= 20} for n, step in enumerate(steps_of(3))]
    for step in copied[10:14]:
        step["images.top"] = np.zeros_like(step["images.top"])
    good = ([step | {"success": True} for step in steps_of(seed)[:8]] for seed in (7, 8, 9))
    recordings = viewed(run, "--data", record("trials", [*good, copied]))
    assert set(recordings) == {
        "Episode 3, trained on, failed",
        *(f"Episode {n}, not trained on, succeeded" for n in (0, 1)),
    }
    shown = recordings["Episode 3, trained on, failed"]
    assert [step for step, (value,) in shown["/events/takeover"].items() if value] == [20, 21, 22, 23]
    assert [step for step, (text,) in shown["/notes"].items() if "is black" in text] == [10, 11, 12, 13]
    assert shown["/events/alert"][12] == [1]
    assert shown["/neighbours"][16][0].startswith("1. episode 3, step 16")


def test_a_dataset_is_shown_alone(run):
    (shown,) = viewed(run.parent / "demos", "--episodes", 1).values()
    frames = [np.asarray(Image.open(BytesIO(bytes(shown[f"/cameras/{n}"][5][0]))), float) for n in range(2)]
    assert min(np.abs(frame - steps_of(1)[5]["images.top"]).mean() for frame in frames) < 15  # JPEG
    assert "/actions/0/planned" not in shown


def test_mistakes_are_refused_before_anything_is_written(run, refused, monkeypatch):
    assert "the dataset has 0 to 3" in refused("view", run, "--episodes", 9, "--output", "a.rrd")
    assert "ends in .rrd" in refused("view", run, "--output", "a.png")
    policy = shutil.copytree(find_policy(run), "policy")
    assert "apart from its run" in refused("view", policy, "--output", "a.rrd")
    config = Path(policy, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"fps": 10}))
    assert "differ in their rate" in refused("view", run, "--compare", policy, "--output", "a.rrd")
    monkeypatch.setattr(window.sys, "platform", "linux")
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    assert "--output FILE.rrd" in refused("view", run)
    assert "--view FILE.rrd" in refused("serve", run, "--view")
    assert list(Path().iterdir()) == [Path("policy")]


class OneCorner(torch.nn.Module):
    """Has no keypoints, and gives no gradient."""

    def __init__(self, like, gain):
        super().__init__()
        self.features, self.gain = like.features, gain

    def forward(self, frames):
        corner = frames[..., :3, -3:].detach().mean((2, 3, 4))
        return self.gain * corner[..., None].expand(-1, -1, self.features)


def test_attention_finds_what_any_encoder_looks_at_and_leaves_an_ignored_camera_clear(run):
    policy = diffpolicy.load(run)
    encoders, frames = policy.encoder.by_key, torch.zeros(1, 2, *arm.SIZE, 3, dtype=torch.uint8)
    frames[:, :, :6, -6:] = 255
    for key, gain in (("images.top", 10), ("images.side", 0)):
        encoders[key] = OneCorner(encoders[key], gain)
    obs = {"images.top": frames, "images.side": frames, "state": torch.tensor(arm.HOME).expand(1, 2, 3)}
    found = attention(policy, obs)
    (_, watched), (frame, ignored) = found["images.top"], found["images.side"]
    assert watched[0, -1] == watched.max() > 100 * max(ignored.max(), watched[2:].max(), watched[:, :-2].max())
    assert np.abs(np.asarray(attention_pictures(policy, obs)["images.side"], int) - frame).max() <= 1


def test_a_recording_gets_an_overlay(run):
    diffpolicy.evaluate(run, {"eval.overlay": True, "output_dir": "out"})
    (video,) = Path("out").rglob("*.mp4")
    with av.open(video) as opened:
        frames = [frame.to_ndarray(format="rgb24") for frame in opened.decode(video=0)]
    assert (video.name, len(frames)) == (f"episode_{HELD_OUT}.mp4", STEPS)
    red, green, _ = frames[10][-60:].astype(int).T
    assert (red - green > 60).any()  # the plans, below the cameras


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="stops a process")
def test_a_live_view_shows_the_robot_and_never_holds_it_up(run, monkeypatch):
    monkeypatch.setattr(live, "NICENESS", 0)  # or the test would wait for every other process
    monkeypatch.setattr(live, "monotonic", count(1, 1 / 30).__next__)
    policy, steps = diffpolicy.load(run), steps_of(5)
    view = live.LiveView(policy.spec.metadata, Path("live.rrd"))
    view._drawer.send_signal(signal.SIGSTOP)
    try:
        with serving(policy, on_chunk=view.show) as address, Client(address) as client:
            requests = [{key: step[key] for key in policy.spec.observations} for step in 6 * steps]
            requests[3]["images.top"] = np.zeros_like(requests[3]["images.top"])
            sent = [client.infer(request)["actions"][0] for request in requests]
    finally:
        view._drawer.send_signal(signal.SIGCONT)
        view.close()
    (shown,) = read("live.rrd").values()
    assert live.MAX_WAITING <= len(shown["/cameras/0"]) < len(sent)
    np.testing.assert_array_equal(actions_in(shown, "planned")[:STEPS, 0], sent[:STEPS])
    assert "is black" in shown["/notes"][3][0] and "is black" not in shown["/notes"][4][0]
