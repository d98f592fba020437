import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.improvement.experience import Experience
from diffpolicy.improvement.learner import Transitions
from diffpolicy.registry import ENVS
from diffpolicy_client.controller import ChunkRequest
from tests.data import writers
from tests.helpers import ROOT, TINY, newest_checkpoint, robot_data
from tests.improvement import reach

PRACTICE = {"improve.episodes": 60, "improve.steps": 60, "eval.episodes": 30, "eval.processes": 1, "env.name": "reach"}
OBS = {"place": np.array([[[0.1], [0.2]], [[0.5], [0.55]]])}


@pytest.fixture(scope="module", autouse=True)
def _simulator():
    ENVS.names()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ENVS._factories, "reach", reach.Reach)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reach")
    writers.write_npz(folder / "demos", reach.demonstrations())
    diffpolicy.train(folder / "demos", reach.DESIGN | {"train.steps": 400}, folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def improved(source):
    before = contents(source)
    diffpolicy.improve(source, PRACTICE, source.with_name("improved"))
    assert contents(source) == before
    return source.with_name("improved")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def result_of(run_dir):
    return json.loads(Path(run_dir, "improvement.json").read_text())


def tensors(run_dir, name):
    return load_file(newest_checkpoint(Path(run_dir)) / f"{name}.safetensors")


def record(run_dir, folder, episodes, seed=500_000, changes=None):
    settings = {"env.name": "reach", "eval.episodes": episodes, "eval.videos": 0, "eval.collect": True}
    diffpolicy.evaluate(run_dir, settings | {"eval.record": folder, "eval.seed": seed} | (changes or {}))


def test_practice_beats_the_demonstrations(source, improved):
    assert reach.success_rate(source) < 0.3
    assert reach.success_rate(improved) > 0.9
    assert not result_of(improved)["kept_source"]
    assert (improved / "curves.png").stat().st_size > 5000
    assert tensors(improved, "state/experience")["lengths"].shape == (60,)


def test_a_stopped_improvement_resumes_exactly_even_from_a_damaged_round(source, improved, capsys):
    diffpolicy.improve(source, PRACTICE | {"improve.stop_at": 2}, "parted")
    assert "improve resume=parted" in capsys.readouterr().out
    assert not Path("parted/improvement.json").exists()
    (newest_checkpoint(Path("parted")) / "state/learner.safetensors").write_bytes(b"")
    assert main(["train", "resume=parted"]) == 0
    for name in ("policy/model", "state/experience", "state/learner"):
        torch.testing.assert_close(tensors("parted", name), tensors(improved, name), rtol=0, atol=0)
    assert result_of("parted") == result_of(improved)
    assert Path("parted/metrics.jsonl").read_text() == (improved / "metrics.jsonl").read_text()


def test_a_source_that_is_not_beaten_is_kept_with_the_new_experience(improved, capsys):
    short = {"improve.episodes": 5, "improve.steps": 2, "+env.goal": 0.01}  # which every policy reaches
    kept = diffpolicy.improve(improved, PRACTICE | short, "again")
    assert result_of("again")["kept_source"]
    assert "not beaten" in capsys.readouterr().out
    np.testing.assert_array_equal(kept.predict(OBS, seed=0), diffpolicy.load(improved).predict(OBS, seed=0))
    assert len(tensors("again", "state/experience")["lengths"]) == 65


def test_one_more_success_is_not_a_win(source):
    diffpolicy.improve(source, PRACTICE | {"eval.episodes": 3}, "few")
    result = result_of("few")
    assert result["success_rate"] > result["source_success_rate"]
    assert result["kept_source"]


def test_a_row_does_not_depend_on_its_batch_and_committed_actions_are_kept(improved):
    policy, noise = diffpolicy.load(improved), np.random.default_rng(0).normal(size=(2, 4, 1))
    alone = policy.predict({"place": OBS["place"][1:]}, noise=noise[1:])
    np.testing.assert_allclose(policy.predict(OBS, noise=noise)[1:], alone, atol=1e-6)
    requests = [ChunkRequest(3, np.full((2, 1), 0.02, np.float32), 1), ChunkRequest(3, None, 1)]
    held, free = policy.plan({"place": torch.tensor(OBS["place"]).float()}, [torch.Generator()] * 2, requests)
    assert held[0] == pytest.approx(0.02)
    assert free.mean() > 0.08


def test_an_improved_policy_exports(improved):
    session = pytest.importorskip("onnxruntime").InferenceSession
    assert main(["export", str(improved), "--output", "policy.onnx"]) == 0
    noise = np.random.default_rng(1).normal(size=(2, 4, 1)).astype(np.float32)
    (actions,) = session("policy.onnx").run(None, {"place": OBS["place"].astype(np.float32), "noise": noise})
    np.testing.assert_allclose(actions, diffpolicy.load(improved).predict(OBS, noise=noise), atol=1e-5)


def test_an_improved_run_is_scored_offline_and_fine_tuned_like_any_other(source, improved, capsys):
    assert diffpolicy.evaluate(improved, {"output_dir": "offline"})
    tuned = diffpolicy.train(source.with_name("demos"), {"task": "custom", "init_from": improved, "train.steps": 1})
    assert (tuned.sampler, tuned.process.noise_scale) == (None, diffpolicy.load(source).process.noise_scale)
    assert "critic of the improved policy is left behind" in capsys.readouterr().out


def test_outcomes_alone_improve_a_policy_and_no_episode_counts_twice(source, refused, capsys):
    record(source, "trials", 80)
    diffpolicy.improve(source, {"improve.steps": 60}, "first", data="trials")
    assert "more trials of this run with --collect" in capsys.readouterr().out
    assert result_of("first")["kept_source"]
    assert "has learnt from every episode" in refused("improve", "checkpoint=first", "data.path=trials")
    record("first", "more", 20, seed=600_000)
    for number, path in enumerate(Path("more/episodes").iterdir(), 80):
        shutil.copy(path, f"trials/episodes/episode_{number:06d}.npz")
    diffpolicy.improve("first", {"improve.steps": 2}, "second", data="trials")
    assert len(tensors("second", "state/experience")["lengths"]) == 100
    assert reach.success_rate("second") > 0.6


def test_trials_with_changed_settings_are_learnt_from_and_judge_nothing(source):
    record(source, "trials", 40, changes={"process.noise_scale": 1})
    diffpolicy.improve(source, {"improve.steps": 2}, "first", data="trials")
    record("first", "more", 20, seed=600_000)
    diffpolicy.improve("first", {"improve.steps": 2, "data.successes": list(range(20))}, "second", data="more")
    assert result_of("second")["kept_source"]
    assert result_of("second")["more_trials"]["source"] > 10


def test_corrections_are_learnt_but_not_what_led_to_them_and_nothing_is_forgotten(source):
    taken_over = {"intervention": np.arange(12) >= 6}
    writers.write_npz(
        Path("helped"), [reach.episode([-0.2] * 6 + [0.13] * 6, -1.5 - n / 99) | taken_over for n in range(9)]
    )
    policy = diffpolicy.improve(source, {"improve.steps": 200}, "new", data="helped")
    places = np.array([[-2.5, -2.37], [-2.3, -2.5], [0.43, 0.5]])[..., None]
    corrected, mistaken, shown = policy.predict({"place": places}, noise=np.zeros((3, 4, 1))).mean((1, 2))
    assert corrected == pytest.approx(0.13, abs=0.02)
    assert mistaken > 0
    assert shown == pytest.approx(0.07, abs=0.03)


def test_a_camera_policy_learns_from_shrunk_frames_with_lerobots_flags(train):
    run = train("image.resize=[8,10]", "encoder.channels=[4]", "encoder.strides=[2]")
    episodes = [{key: values[n : n + 6] for key, values in robot_data().items()} for n in range(7)]
    for number, episode in enumerate(episodes):
        episode["wrist.rgb"] = episode["wrist.rgb"][:, ::2, ::2]
        episode["next.success"] = np.arange(6) >= (0, 3, 5, 9, 9, 9, 9)[number]
        episode["intervention"] = (np.arange(6) > 2) & (number == 6)
    writers.write_npz(Path("trials"), episodes)
    assert main(["improve", f"checkpoint={run}", "run_dir=new", "data.path=trials", "improve.steps=2"]) == 0
    experience = tensors("new", "state/experience")
    assert experience["lengths"].tolist() == [6, 4, 6, 6, 6, 6]
    assert experience["successes"].tolist() == [True] * 3 + [False] * 3
    diffpolicy.improve(run, {"improve.steps": 2, "data.successes": [1, 3, 5], "data.episodes": 6}, "named", "trials")
    assert diffpolicy.load(newest_checkpoint(Path("named")) / "candidate").sampler
    assert tensors("named", "state/experience")["successes"].tolist() == [False, True] * 3
    assert diffpolicy.load("new").agent().act({key: values[0] for key, values in robot_data().items()}).shape == (3,)


@pytest.mark.parametrize(
    ("targets", "key", "shape"), [("null", "states", (18, 64 + 2 + 2)), ("auto", "features/image", (0, 1, 64))]
)
def test_a_camera_policy_practises(pusht, targets, key, shape):
    small = ["task=pusht_image", f"data.path={pusht}", "encoder.channels=[4]", "encoder.strides=[4]", "env.max_steps=9"]
    assert main(["train", *small, *TINY, f"transforms.targets={targets}", "run_dir=run"]) == 0
    brief = ["improve.episodes=2", "improve.steps=2", "eval.episodes=1"]
    assert main(["improve", "checkpoint=run", "run_dir=new", *brief]) == 0
    assert tensors("new", "state/experience")[key].shape == shape


def test_a_policy_with_a_stride_practises_by_waypoints(source):
    timing = {"policy.waypoint_stride": 2, "policy.n_obs_steps": 3, "policy.n_action_steps": 4, "train.steps": 300}
    diffpolicy.train(source.with_name("demos"), reach.DESIGN | timing, "strided")
    diffpolicy.improve("strided", PRACTICE, "new")
    assert tensors("new", "state/experience")["lengths"].max() == reach.STEPS // 2
    assert reach.success_rate("strided") < 0.4
    assert reach.success_rate("new") > 0.8


def test_a_success_ends_an_episode_and_running_out_of_time_does_not():
    lengths, successes = torch.tensor([2, 10, 2]), torch.tensor([True, False, False])
    blank = torch.zeros(14, 1, 1)
    transitions = Transitions(Experience(blank[:, 0], blank, blank[:, 0], blank[:, 0, 0], lengths, successes))
    later = 0.5 * transitions.discount
    assert transitions.returns(torch.full((14,), 0.5)).tolist() == pytest.approx([later, 1, *[later] * 11, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "improve.episodes=N"),
        (["improve.episodes=5", "data.path=x"], "either"),
        (["improve.episodes=5"], "without a simulator"),
        (["improve.episode=5"], "Did you mean 'improve.episodes'"),
        (["improve.episodes=5", "env.name=pusht"], "observes 'place'"),
        (["data.path=DEMOS"], "mark each episode's outcome"),
    ],
)
def test_a_mistake_is_refused_before_a_folder_is_made(source, refused, arguments, named):
    arguments = [each.replace("DEMOS", str(source.with_name("demos"))) for each in arguments]
    assert named in refused("improve", f"checkpoint={source}", "run_dir=new", *arguments)
    assert not Path("new").exists()


def test_runs_are_neither_overwritten_nor_resumed_as_the_other_kind(source, improved, refused):
    assert "already holds a run" in refused("improve", f"checkpoint={source}", f"run_dir={source}", "data.path=x")
    assert "is a training run" in refused("improve", f"resume={source}")
    assert "keeps its settings" in refused("improve", f"resume={improved}", "improve.episodes=99")


def test_the_stored_improvement_opens_and_resumes():
    shutil.copytree(ROOT / "tests/fixtures/improvement_v1/run", "run")
    expected = np.load(ROOT / "tests/fixtures/improvement_v1/prediction.npy")
    np.testing.assert_allclose(diffpolicy.load("run").predict(OBS, seed=0), expected, atol=1e-5)
    diffpolicy.improve(settings={"resume": "run"})
    assert result_of("run")["episodes"] == 21
