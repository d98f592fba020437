import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import av
import h5py
import numpy as np
import pytest
import zarr

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.config.settings import DataSettings
from diffpolicy.config.stored import read_config
from diffpolicy.data.formats import open_source
from diffpolicy.envs.aloha import Aloha, AlohaReplay
from diffpolicy.envs.aloha import env as aloha
from diffpolicy.envs.replay import open_with_simulator
from diffpolicy.evaluation.rollout import roll_out
from tests.data import writers
from tests.helpers import ROOT, TINY, reference_file

pytest.importorskip("gym_aloha")

SHORT = [*TINY, "env.max_steps=3", "eval.every=0", "eval.videos=0"]
SIZE = [24, 32]


def reach(steps, seed=0):
    """Both arms swing down towards the objects and open their grippers."""
    start = np.tile([0, -0.96, 1.16, 0, -0.3, 0, 0.1], 2)
    goal = np.tile([0, 0.2, 0.5, 0, 0.6, 0, 1], 2) + np.random.default_rng(seed).normal(0, 0.1, 14)
    return np.linspace(start, goal, steps, dtype=np.float32)


def record(keys=("joints", "objects"), seeds=(0, 1, 2), steps=6, **settings):
    episodes = []
    with closing(Aloha(**settings)) as env:
        for seed in seeds:
            env.reset(seed)
            rows = []
            for action in reach(steps, seed):
                rows.append(env.observe(keys) | {"action": action})
                env.step(action)
            episodes.append({key: np.stack([row[key] for row in rows]) for key in rows[0]})
    return episodes


def train(path, *settings, task="aloha", run="run"):
    assert main(["train", f"task={task}", f"data.path={path}", f"run_dir={run}", *SHORT, *settings]) == 0
    return read_config(Path(run))


def with_frames(path, keys=("top", "joints"), **data):
    env = {"name": "aloha", "image_size": SIZE}
    return open_with_simulator(DataSettings(obs_keys=list(keys), val_fraction=0, **data), env, path, must_fit=True)[0]


@pytest.fixture
def played(monkeypatch):
    """The keys of each episode that is replayed."""
    calls, play = [], AlohaReplay.play
    monkeypatch.setattr(AlohaReplay, "play", lambda self, inputs, keys: calls.append(keys) or play(self, inputs, keys))
    return calls


@pytest.fixture
def stock(monkeypatch):
    """gym-aloha's own environment, less the three frames that it draws at every step."""
    with monkeypatch.context() as importing:
        import mujoco  # noqa: F401 (before MUJOCO_GL changes)

        importing.setenv("MUJOCO_GL", "off")
        module = pytest.importorskip("gym_aloha.env")
    monkeypatch.setattr(module.mujoco.Physics, "render", lambda *_, **__: np.zeros(1))
    return module


@pytest.mark.parametrize("task", ["transfer_cube", "insertion"])
def test_simulators_that_share_a_model_each_follow_gym_aloha(stock, task):
    original, ours, other = stock.AlohaEnv(task), Aloha(task), Aloha(task)
    assert ours._model is other._model
    for seed in (3, 200_000):
        for env in (original, ours, other):
            env.reset(seed=seed)
        for action in reach(60, seed):
            expected = original._env.task.get_observation(original._env.physics)
            for key, values in ours.observe(["qpos", "qvel", "env_state"]).items():
                np.testing.assert_array_equal(values, expected[key].astype(np.float32))
            other.step(-action)
            assert ours.step(action).score == original.step(action.astype(float))[1] / 4


@pytest.mark.parametrize("task", ["transfer_cube", "insertion"])
def test_every_set_of_contacts_is_rewarded_as_in_gym_aloha(stock, task):
    left, right, is_transfer = aloha.LEFT_GRIPPER, aloha.RIGHT_GRIPPER, task == "transfer_cube"
    cube = [("red_box", other) for other in (left, right, "table")]
    peg = [("red_peg", other) for other in (left, right, "table", "pin", "socket-1", "socket-4")]
    pairs = cube if is_transfer else [*peg, ("socket-2", left), ("socket-2", right), ("socket-3", "table")]
    original = stock.TransferCubeTask() if is_transfer else stock.InsertionTask()
    rewards = set()
    for present in product([False, True], repeat=len(pairs)):
        contacts = [pair for pair, is_present in zip(pairs, present, strict=True) if is_present]
        data = SimpleNamespace(ncon=len(contacts), contact=[SimpleNamespace(geom1=a, geom2=b) for a, b in contacts])
        reward = original.get_reward(SimpleNamespace(data=data, model=SimpleNamespace(id2name=lambda name, _: name)))
        assert (aloha.transfer_reward if is_transfer else aloha.insertion_reward)(set(contacts)) == reward
        rewards.add(reward)
    assert rewards == {0, 1, 2, 3, 4}


def test_a_peg_on_the_pin_ends_the_episode_and_so_does_the_limit():
    env, (action,) = Aloha("insertion", max_steps=2), reach(1)
    env.reset(0)
    assert [env.step(action) for _ in range(2)] == [(0, False, False), (0, False, True)]
    env.reset(0)
    env.place(action, [0.08, 0.5, 0.2, 1, 0, 0, 0, 0, 0.5, 0.2, 1, 0, 0, 0])
    assert env.step(action) == (1, True, True)


def test_a_persons_transfers_succeed_with_gym_alohas_reward_at_every_step(stock):
    source = open_source(reference_file("datasets/aloha/transfer_cube_human.zarr"))
    original, ours = stock.AlohaEnv("transfer_cube"), Aloha()
    starts = np.stack([source.read("objects", episode, 0, 1)[0] for episode in range(50)])
    for seed in (0, 1):
        original.reset(seed=seed)
        ours.reset(seed)
        episode = int(np.abs(starts - ours.observe(["objects"])["objects"]).sum(1).argmin())
        actions = source.read("action", episode, 0, 400).astype(float)
        scores = [ours.step(action).score for action in actions]
        assert scores == [original.step(action)[1] / 4 for action in actions]
        assert max(scores) == 1


def test_rollouts_import_neither_dm_control_nor_torch():
    code = "import sys; from diffpolicy.envs.aloha import Aloha; Aloha().reset(0); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "mujoco" in modules
    assert not {"dm_control", "torch"} & set(modules)


def test_a_run_from_state_finds_its_task_and_stands_alone():
    path = writers.write_buffer(Path("demos.zarr"), record(task="insertion"))
    config = train(path, "eval.episodes=1")
    assert (config["env"]["task"], config["choices"]["recipe"]) == ("insertion", "auto")
    assert config["data"]["obs_keys"] == ["joints", "objects"]
    shutil.rmtree(path)
    policy = diffpolicy.load("run")
    assert policy.spec.fps == 50
    alone, shared = (roll_out(policy, policy.spec.env, [4, 5], 2, processes) for processes in (1, 2))
    np.testing.assert_array_equal([each.actions for each in alone], [each.actions for each in shared])
    settings = ["eval.episodes=2", "eval.videos=1", "eval.latency=1", "eval.record=rollouts", "output_dir=scores"]
    assert main(["eval", "checkpoint=run", *settings]) == 0
    assert json.loads(Path("scores/results.json").read_text())["env"]["task"] == "insertion"
    assert open_source("rollouts").keys["objects"].shape == (14,)
    with av.open(str(next(Path("scores").rglob("*.mp4")))) as video:
        red, green, _ = next(video.decode()).to_ndarray(format="rgb24").reshape(-1, 3).T
    assert ((red > 150) & (green < 80)).any()  # the peg


def test_replay_draws_what_a_rollout_would_have_seen():
    episodes = record(["joints", "objects", "top", "velocities"], [0], steps=12, image_size=SIZE)
    frames, velocities = episodes[0].pop("top"), episodes[0].pop("velocities")
    source = with_frames(writers.write_buffer(Path("demos.zarr"), episodes), ["top", "velocities"]).source
    errors = np.abs(source.read("top", 0, 0, 12).astype(int) - frames).mean()
    assert errors < 0.01 * np.abs(np.diff(frames.astype(int), axis=0)).mean()
    np.testing.assert_allclose(source.read("velocities", 0, 2, 12), velocities[2:], atol=1e-3)


def test_each_episode_that_is_used_is_replayed_once_whatever_its_file(played):
    episodes = record(steps=3)
    path = writers.write_buffer(Path("demos.zarr"), episodes)
    with_frames(path, ["joints", "objects"])
    assert not played
    first = with_frames(path, episodes=[1]).source.read("top", 1, 0, 3)
    assert played == [["top"]]
    moved = episodes[1] | {"objects": episodes[2]["objects"]}
    other = writers.write_buffer(Path("other.zarr"), [moved, episodes[1]])
    source = with_frames(path, more_paths=[str(other)], exclude=[0, 2]).source
    assert len(played) == 2
    np.testing.assert_array_equal(source.read("top", 4, 0, 3), first)
    assert source.origin("top", 1) == source.origin("top", 4) != source.origin("top", 3)
    assert (source.read("top", 3, 0, 3) != first).any()


def test_runs_that_start_together_share_the_replays(played):
    path = writers.write_buffer(Path("demos.zarr"), record(steps=40))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: with_frames(path, ["velocities"]), range(2)))
    assert len(played) == 3


def test_an_interrupted_replay_keeps_its_whole_episodes(played, monkeypatch):
    path, create = writers.write_buffer(Path("demos.zarr"), record(steps=2)), zarr.create_array

    def interrupted(*arguments, **options):
        create(*arguments, **options)
        if len(played) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(zarr, "create_array", interrupted)
    with pytest.raises(KeyboardInterrupt):
        with_frames(path)
    with_frames(path)
    assert len(played) == 4


def test_a_run_from_the_camera_resumes_and_is_scored_on_replayed_frames(played):
    path = writers.write_buffer(Path("demos.zarr"), record())
    config = train(path, f"env.image_size={SIZE}", "eval.episodes=1", "train.stop_at=1", task="aloha_image")
    assert config["env"] == {"name": "aloha", "task": "transfer_cube", "image_size": SIZE, "shadows": False} | {
        "max_steps": 3
    }
    assert main(["train", "resume=run"]) == 0
    assert len(played) == 3
    other = writers.write_buffer(Path("other.zarr"), record(seeds=[7]))
    assert main(["eval", "checkpoint=run", f"data.path={other}"]) == 0
    assert len(played) == 4


def published(size=SIZE):
    frames = np.random.default_rng(0).integers(256, size=(6, *size, 3), dtype=np.uint8)
    return [{"action": each["action"], "state": each["joints"], "camera": frames} for each in record()]


def test_lerobots_dataset_trains_and_rolls_out_as_it_is(monkeypatch):
    monkeypatch.setattr(writers, "FPS", 50)
    monkeypatch.setattr(writers, "CAMERA", "observation.images.top")
    path = writers.write_lerobot(Path("demos"), published(), fps=50)
    features = json.loads((path / "meta/info.json").read_text())["features"]
    features |= {key: {"dtype": "float32", "shape": [14]} for key in ("observation.state", "action")}
    writers.edit_json(path / "meta/info.json", features=features)
    (path / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "Insert the peg into the socket."}))
    config = train(path, "eval.episodes=1")
    assert sorted(config["data"]["obs_keys"]) == ["observation.images.top", "observation.state"]
    assert [config["env"][key] for key in ("task", "image_size", "shadows")] == ["insertion", SIZE, True]


def test_acts_files_train_and_roll_out_as_they_are(refused):
    path = writers.write_aloha(Path("sim_transfer_cube_human"), published([480, 640]))
    for name in path.iterdir():
        with h5py.File(name, "a") as file:
            file["observations/qvel"] = np.gradient(file["observations/qpos"], axis=0)
    config = train(path, "eval.episodes=1")
    assert sorted(config["data"]["obs_keys"]) == ["observations/images/top", "observations/qpos"]
    assert [config["env"][key] for key in ("task", "image_size", "shadows")] == ["transfer_cube", [480, 640], True]
    assert train(path, task="aloha_image", run="by_our_names")["env"] == config["env"]

    command = "train", "task=aloha", f"data.path={path.rename('demos')}"
    assert "Add env.task=transfer_cube or" in refused(*command)
    assert "cannot be replayed" in refused(*command, "env.task=insertion", "data.obs_keys=[joints,objects]")
    assert "Leave out env.image_size" in refused(*command, "env.task=insertion", "env.image_size=[96,128]")


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda each: each | {"action": each["action"][:, :7]}, [], "ALOHA takes 14"),
        (lambda each: each | {"action": np.degrees(each["action"])}, [], "radians"),
        (lambda each: each | {"joints": each["joints"][:, :7]}, [], "no 14 joint positions"),
        (lambda each: each | {"objects": each["objects"][:, :3]}, [], "not 1 or 2 poses"),
        (lambda each: {key: each[key] for key in ("action", "joints")}, [], "neither 'objects' nor"),
        (dict, ["env.task=insertion"], "Set env.task=transfer_cube"),
        (dict, ["data.fps=30"], "recorded at 30 Hz"),
        (dict, ["data.stride=2"], "Leave out data.stride"),
        (dict, ["data.obs_keys=[wrist]"], "no key 'wrist'"),
    ],
)
def test_data_that_does_not_fit_is_refused(refused, change, settings, message):
    path = writers.write_buffer(Path("demos.zarr"), [*map(change, record(seeds=[0]))])
    assert message in refused("train", "task=aloha", f"data.path={path}", *settings)


def test_a_missing_or_unsupported_gym_aloha_is_refused_before_the_data_is_opened(refused, monkeypatch):
    monkeypatch.setattr(aloha, "version", lambda _: "0.2.0")
    assert "only 0.1 is supported" in refused("train", "task=aloha", "data.path=absent")
    monkeypatch.setitem(sys.modules, "gym_aloha.constants", None)
    assert "pip install '.[aloha]'" in refused("train", "task=aloha", "data.path=absent")
