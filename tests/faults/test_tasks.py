"""Several tasks in one dataset, and the instructions that a policy is given."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.config.settings import DataSettings
from diffpolicy.config.stored import read_config
from diffpolicy.data.split import Part, divide
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.modalities.text import Text
from tests.core.strategies import seeded
from tests.data.writers import write_buffer, write_npz
from tests.faults.arm import arm, train
from tests.helpers import newest_checkpoint
from tests.recipe.recordings import auto_trainer

WORDS = ["left", "right", "up", "go", "please", "coffee"]
NOW = {"state": arm()[0]["state"][0]}
QUICK = {"train.steps": 1, "train.batch_size": 4, "data.val_fraction": 0, "device": "cpu"}


def embed(model, sentences):
    counts = np.array([[sentence.count(word) for word in WORDS] + [0.1] for sentence in sentences], np.float32)
    return counts / np.linalg.norm(counts, axis=1, keepdims=True)


@pytest.fixture(autouse=True)
def _words_are_counted(monkeypatch):
    monkeypatch.setattr("diffpolicy.modalities.text._embed", embed)


def told(**counts):
    """So many episodes of each way to go."""
    tasks = [f"go {way}" for way, count in counts.items() for _ in range(count)]
    return [episode | {"task": task} for episode, task in zip(arm(len(tasks), 24), tasks, strict=True)]


@pytest.fixture
def policy():
    return diffpolicy.train(told(left=2, right=2), QUICK, "run")


@pytest.mark.parametrize(("counts", "shares"), [((24, 5, 9), (1, 1, 1)), ((45, 44, 1), (39, 39, 10))])
def test_tasks_are_drawn_equally_and_each_is_held_out_but_a_stray_one_does_not_take_over(counts, shares):
    episodes = told(**dict(zip(WORDS, counts, strict=False)))
    trainer = auto_trainer(episodes, data__trim_idle=False, train__mixup=False)
    held_out = {episodes[number]["task"] for number in trainer.config.data.val_episodes}
    assert held_out == {f"go {way}" for way, count in zip(WORDS, counts, strict=False) if count > 1}
    drawn = sum((trainer.load_batch(step).vectors["task"][:, -1, :3] > 0).sum(0) for step in range(10))
    assert (drawn / drawn.sum()).tolist() == pytest.approx(np.divide(shares, sum(shares)), abs=0.025)


@seeded(100)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=20), st.sampled_from(["auto", 0.1, 0.5, 0.9]))
def test_the_split_leaves_every_task_an_episode_to_learn_from(counts, val_fraction):
    tasks = dict(enumerate(str(task) for task, count in enumerate(counts) for _ in range(count)))
    part, data = Part(Path(), set(tasks), None), DataSettings(val_fraction=val_fraction)
    training, held_out = divide(data, [part], set(tasks), list(tasks), tasks, {})
    assert {tasks[episode] for episode in training} == set(tasks.values())
    assert bool(held_out) == (max(counts) > 1)


@pytest.mark.parametrize(("sentences", "held_out"), [(5, 0), (24, 3)])
def test_tasks_of_one_episode_are_all_learnt_unless_they_are_many(sentences, held_out):
    episodes = [each | {"task": "go left" + " please" * n} for n, each in enumerate(arm(sentences, 24))]
    trainer = auto_trainer(episodes)
    assert len(trainer.config.data.val_episodes) == held_out
    assert len(trainer.policy.spec.observations["task"]["known"]) == sentences - held_out


def test_a_folder_for_each_task_names_it_and_the_run_resumes_and_is_scored():
    Path("tasks").mkdir()
    write_npz(Path("tasks/go_left"), arm(4, 24))
    write_buffer(Path("tasks/go-right.zarr"), arm(4, 24, seed=1))
    train("tasks", "train.stop_at=1")
    assert main(["train", "resume=run"]) == 0
    assert diffpolicy.load("run").spec.metadata["observations"]["task"]["sentences"] == ["go right", "go left"]
    assert "| go right |\n| go left |" in (newest_checkpoint(Path("run")) / "policy/README.md").read_text()
    assert [episode // 4 for episode in read_config(Path("run"))["data"]["val_episodes"]] == [0, 1]
    assert diffpolicy.evaluate("run", data="tasks/go_left")["action_error"] > 0


def test_several_paths_are_one_task_unless_the_instruction_is_asked_for():
    paths = [write_npz(Path(name), arm(2, 24, seed)) for seed, name in enumerate(("left", "right"))]
    for name, keys, known in (("one", "null", []), ("two", "[state,task]", ["left", "right"])):
        train(paths[0], f"data.more_paths=[{paths[1]}]", f"data.obs_keys={keys}", "data.val_fraction=0", name=name)
        assert list(diffpolicy.load(name).spec.observations.get("task", {}).get("known", [])) == known


@pytest.mark.parametrize("blank", ["", "  "])
def test_an_empty_instruction_is_refused(policy, blank):
    history = {"state": np.tile(NOW["state"], (1, policy.n_obs_steps, 1)), "task": blank}
    with pytest.raises(UserError, match="needs an instruction, such as 'go left'"):
        policy.predict(history)
    for agent in (policy.agent(), RealTimeAgent(policy)):  # the latter is what LeRobot's plugin drives
        with pytest.raises(UserError, match="'task' is empty"):
            agent.act(NOW | {"task": blank})


def test_other_wording_acts_as_the_nearest_instruction_and_an_unrelated_one_is_an_alert(policy):
    agents = [policy.agent(seed=0) for _ in range(4)]
    asked = "go left", "go right", "right, please", "make me a coffee"
    left, right, reworded, _ = (agent.act(NOW | {"task": task}) for agent, task in zip(agents, asked, strict=True))
    assert np.array_equal(reworded, right) and not np.array_equal(left, right)
    assert [[alert.kind for alert in agent.alerts] for agent in agents] == [[], [], [], ["instruction"]]
    with pytest.raises(UserError, match="unlike any instruction"):
        policy.agent(strict=True).act(NOW | {"task": asked[-1]})


def test_tasks_that_a_new_one_displaced_raise_an_alert_until_they_are_trained_again(policy):
    def alerted(run_dir, asked=("left", "right", "up")):
        tuned, ways = diffpolicy.load(run_dir), []
        for way in asked:
            (agent := tuned.agent()).act(NOW | {"task": f"go {way}"})
            ways += [way for alert in agent.alerts if "forgotten" in alert.message]
            assert (f"go {way}" in tuned.spec.metadata["observations"]["task"]["sentences"]) == (way not in ways)
        return ways

    diffpolicy.train(told(up=2), QUICK | {"init_from": "run"}, "new")
    diffpolicy.train(told(up=2), {"resume": "new", "train.steps": QUICK["train.steps"] + 1})
    assert alerted("new") == ["left", "right"]
    diffpolicy.train(told(left=2), QUICK | {"init_from": "new"}, "again")
    assert alerted("again") == ["right", "up"]
    assert read_config(Path("again"))["optimizer"] == read_config(Path("new"))["optimizer"]
    trailing = [each | {"task": np.array(["go left"] * 22 + [""] * 2)} for each in told(left=2)]
    diffpolicy.train(trailing, QUICK | {"init_from": "run"}, "same")
    assert alerted("same", ("left", "right")) == []
    diffpolicy.train(told(left=2, right=2, up=2), QUICK | {"init_from": "run"}, "all")
    assert alerted("all") == []


def test_a_fine_tune_on_one_new_task_still_tells_the_old_instructions_apart(policy, monkeypatch):
    diffpolicy.train(told(up=2), QUICK | {"init_from": "run"}, "tuned")
    monkeypatch.setattr("diffpolicy.modalities.text._embed", None)
    tuned = diffpolicy.load("tuned")
    assert len({tuned.agent(0).act(NOW | {"task": f"go {way}"}).tobytes() for way in WORDS[:3]}) == 3


@pytest.mark.parametrize("denoiser", ["mlp", "unet"])
@pytest.mark.parametrize(("way", "share"), [("left", 0.1), ("up", 1)])
def test_without_the_old_data_a_fine_tune_lowers_the_rates_unless_its_task_is_new(tmp_path, denoiser, way, share):
    def rates(name, counts, settings):
        write_npz(tmp_path / name, told(**counts))
        diffpolicy.train(tmp_path / name, QUICK | settings, f"{name}_run")
        return [read_config(Path(f"{name}_run"))["optimizer"][key] for key in ("lr", "muon_lr")]

    lr, muon_lr = rates("old", {"left": 2, "right": 2}, {"denoiser": denoiser})
    assert rates("new", {way: 3}, {"init_from": "old_run"}) == pytest.approx([share * lr, share * muon_lr])
    given = {"init_from": "old_run", "optimizer.lr": lr}
    assert rates("given", {way: 3}, given) == pytest.approx([lr, share * muon_lr])


@pytest.mark.parametrize(("way", "settings", "shift"), [("up", {}, 1), ("left", {}, 4), ("up", {"image.shift": 3}, 3)])
def test_a_new_task_of_few_episodes_is_shifted_as_little_as_a_new_policy(way, settings, shift):
    def filmed(**counts):
        frames = np.random.default_rng(0).integers(256, size=(24, 32, 32, 3), dtype=np.uint8)
        return [episode | {"camera": frames} for episode in told(**counts)]

    diffpolicy.train(filmed(left=2, right=2), QUICK | {"image.shift": 4}, "run")
    tuned = diffpolicy.train(filmed(**{way: 3}), QUICK | settings | {"init_from": "run"}, "tuned")
    assert tuned.spec.image.shift == shift


def test_the_plugins_agent_hears_of_an_unrelated_instruction(policy):
    agent = RealTimeAgent(policy, latency=0)
    for task, kinds in (("make me a coffee", ["instruction"]), ("left, please", [])):
        agent.reset()
        agent.act(NOW | {"task": task})
        assert [alert.kind for alert in agent.alerts] == kinds
    with pytest.raises(UserError, match="unlike any instruction"):
        RealTimeAgent(policy, strict=True).act(NOW | {"task": "make me a coffee"})


def test_mixup_stays_within_a_task():
    trainer = auto_trainer(told(left=16, right=2, up=2), data__val_fraction=0, data__by_task=False)
    batch = trainer.load_batch(0)
    assert not batch.actions[::2].equal(batch.actions[1::2])
    assert batch.vectors["task"][::2].equal(batch.vectors["task"][1::2])


def test_the_instruction_scales_the_observations_and_a_fine_tune_with_a_new_key_starts_from_that():
    source = diffpolicy.train(told(left=2, right=2), QUICK | {"train.steps": 8, "optimizer.warmup_steps": 0}, "run")
    mlp = source.encoder.mlp
    assert all(gate.weight.abs().max() > 0.01 for gate in mlp.gates) and len(mlp.gates) == len(mlp.layers)
    episodes = [each | {"force": np.sin(each["state"][:, :2])} for each in told(left=2, right=2)]
    unmoved = {"optimizer.lr": 1e-12, "optimizer.muon_lr": 1e-12, "data.obs_keys": ["force", "state", "task"]}
    tuned = diffpolicy.train(episodes, QUICK | unmoved | {"init_from": "run"}, "tuned")
    now = NOW | {"task": "go left"}
    np.testing.assert_allclose(tuned.agent(0).act(now | {"force": np.ones(2)}), source.agent(0).act(now), atol=1e-3)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_instructions_that_differ_in_one_word_get_features_far_apart_and_keep_them(count):
    episodes = told(**dict.fromkeys(WORDS[:count], 2))
    episodes = [each | {"task": each["task"] + ", please" * 9} for each in episodes]
    settings = QUICK | {"train.steps": 8, "optimizer.warmup_steps": 0, "data.obs_keys": ["state", "task"]}
    encoder = diffpolicy.train(episodes, settings).encoder.by_key["task"]
    features = encoder(encoder.known[:, None])
    assert features.mean(0).abs().max() < 1e-3
    assert features.square().mean().item() == pytest.approx(float(count > 1), abs=1e-3)


@pytest.mark.parametrize("earlier", [["left"], ["left", "left, please" + ", left" * 20]])
def test_a_new_instruction_gets_features_of_the_usual_size_whatever_the_source_knew(earlier):
    """One instruction would leave them too small, and two wordings of it far too large."""
    episodes = [each | {"task": earlier[number % len(earlier)]} for number, each in enumerate(arm(2, 24))]
    diffpolicy.train(episodes, QUICK | {"data.obs_keys": ["state", "task"]}, "run")
    new = [each | {"task": "left, left, up"} for each in arm(2, 24)]
    encoder = diffpolicy.train(new, QUICK | {"init_from": "run", "data.obs_keys": ["state", "task"]}).encoder
    features = encoder.by_key["task"](encoder.by_key["task"].known[:, None])
    assert features.square().mean().item() == pytest.approx(1, abs=1e-3)


def test_an_export_follows_each_instruction_as_the_policy_does():
    session = pytest.importorskip("onnxruntime").InferenceSession
    policy = diffpolicy.train(told(left=2, right=2), QUICK | {"train.steps": 8, "optimizer.warmup_steps": 0}, "run")
    assert main(["export", "run", "--output", "policy.onnx"]) == 0
    obs = {"state": np.tile(NOW["state"], (2, policy.n_obs_steps, 1)).astype(np.float32)}
    obs["task"] = np.repeat(embed("", ["go left", "go right"])[:, None], policy.n_obs_steps, axis=1)
    noise = np.zeros((2, policy.horizon, policy.sample_dim), np.float32)
    (actions,) = session("policy.onnx").run(None, obs | {"noise": noise})
    np.testing.assert_allclose(actions, policy.predict(obs, noise=noise), atol=1e-3)
    assert np.abs(actions[0] - actions[1]).max() > 0.01


def test_a_run_from_before_instructions_had_gates_resumes_and_is_fine_tuned(monkeypatch):
    episodes, describe = told(left=2, right=2), Text.describe
    with monkeypatch.context() as earlier:
        earlier.setattr(Text, "describe", lambda *given: {k: x for k, x in describe(*given).items() if k != "gates"})
        diffpolicy.train(episodes, QUICK | {"train.steps": 2, "train.stop_at": 1}, "run")
    stored = newest_checkpoint(Path("run")) / "policy/config.json"
    config = json.loads(stored.read_text())
    config["observations"]["task"].pop("gates", None)
    stored.write_text(json.dumps(config))
    for settings in ({"resume": "run"}, QUICK | {"init_from": "run"}):
        names = diffpolicy.train(episodes, settings).encoder.mlp.state_dict()
        assert list(names) == [f"{layer}.{kind}" for layer in (0, 2, 4) for kind in ("weight", "bias")]
