import json
import sys
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.envs.pool import EnvPool
from diffpolicy.registry import ENVS
from tests.helpers import TINY, newest_checkpoint, write_zarr

OWN_MODULE = """
import gymnasium
gymnasium.register("Own-v0", "gymnasium.envs.classic_control.pendulum:PendulumEnv", max_episode_steps=4)
"""


class Slider(gymnasium.Env):
    """Succeeds at x >= 2, and falls off at x < -1."""

    action_space = spaces.Dict({"grip": spaces.Box(0, 1, (1,)), "move": spaces.Box(-1, 1, (2, 1))})
    observation_space = spaces.Dict(
        arm=spaces.Dict(x=spaces.Box(-9, 9, (3,), np.float64), mode=spaces.Discrete(3)),
        pair=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Text(9)]),
        top=spaces.Box(0, 1, (3, 6, 8)),
        depth=spaces.Box(0, 9, (6, 8, 1)),
    )

    def __init__(self, label=None):
        self._x = np.zeros(3)

    def reset(self, *, seed=None, options=None):
        self._x[:] = 0, seed, 7
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self._x[0] += action["move"][0, 0]
        info = {"is_success": np.array([self._x[0] >= 2]), "gap": {"x": 2 - self._x[0]}}
        return self._observe(), float(action["move"][0, 0]), self._x[0] < -1, False, info

    def _observe(self):
        top = np.ones((3, 6, 8)) * np.array([0, 0.5, 1])[:, None, None]
        arm = {"x": self._x, "mode": 2}
        return {"arm": arm, "pair": ((0.25, 0.5), "a"), "top": top, "depth": np.full((6, 8, 1), 1.5)}


gymnasium.register("Slider-v0", Slider, max_episode_steps=4)
gymnasium.register("Endless-v0", Slider)


def build(id="Slider-v0", **settings):
    return ENVS.build({"name": "gymnasium", "id": id, **settings})


def play(env, moves):
    env.reset(0)
    return [tuple(env.step(np.array([5, move, 0], np.float32))) for move in moves]


def test_nested_observations_come_under_the_datasets_keys():
    env = build(observations={"front": "top", "tail": "arm/x[-2:]", "state": ["arm/x[:1]", "pair/0", "arm/mode"]})
    env.reset(5)
    obs = env.observe(env.obs_shapes)
    assert {key: values.shape for key, values in obs.items()} == env.obs_shapes
    assert set(obs) == {"arm/x", "arm/mode", "pair/0", "top", "depth", "front", "tail", "state"}
    assert (obs["front"].shape, obs["front"][0, 0].tolist()) == ((6, 8, 3), [0, 128, 255])
    assert {key for key, values in obs.items() if values.dtype != np.float32} == {"top", "front"}
    assert (obs["tail"].tolist(), obs["state"].tolist(), obs["depth"].max()) == ([5, 7], [0, 0.25, 0.5, 2], 1.5)
    play(env, [1])
    assert obs["arm/x"].tolist() == [0, 5, 7]  # though the simulator reuses its array


@pytest.mark.parametrize(
    ("settings", "moves", "outcomes"),
    [
        ({}, [9, 9], [(0, False, False), (1, True, True)]),
        ({}, [-1, -1], [(0, False, False), (0, False, True)]),
        ({"max_steps": 6}, [0] * 6, [(0, False, False)] * 5 + [(0, False, True)]),
        ({"stop_on_success": False}, [1, 1, -1], [(0, False, False), (1, True, False), (0, False, False)]),
        ({"score": "info/gap/x", "score_range": [2, 0]}, [0.5, -1], [(0.25, False, False), (0, False, False)]),
        ({"score": "return", "max_steps": 2}, [1, -0.5], [(0, False, False), (0.5, False, True)]),
        ({"score": "reward", "success": "score"}, [0.5, 1], [(0.5, False, False), (1, True, True)]),
        ({"success": "terminated"}, [-1, -1], [(0, False, False), (1, True, True)]),
        ({"success": "truncated", "max_steps": 2}, [0, 0], [(0, False, False), (1, True, True)]),
        ({"success": "truncated", "max_steps": 2}, [-1, -1], [(0, False, False), (0, False, True)]),
    ],
)
def test_success_and_score_are_read_as_the_settings_say(settings, moves, outcomes):
    assert play(build(**settings), moves) == outcomes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": "Slidr-v0"}, "Did you mean 'Slider-v0'"),
        ({"id": "Endless-v0"}, "Set env.max_steps"),
        ({"id": "CartPole-v1"}, "Discrete"),
        ({"id": "Pendulum-v1"}, "no info/is_success or info/success.*terminated"),
        ({"kwargs": {"colour": 1}}, "colour"),
        ({"kwargs": {"max_episode_steps": 1}}, "Use env.max_steps"),
        ({"success": "info/won"}, "info/gap/x, info/is_success"),
        ({"score": "rewad"}, "Did you mean 'reward'"),
        ({"success": "score"}, "needs env.score"),
        ({"score_range": [1, 1]}, "two different"),
        ({"observations": {"state": "arm/y"}}, "Did you mean 'arm/x'"),
        ({"observations": {"image": "render"}}, "gives no images"),
    ],
)
def test_mistakes_are_refused_when_it_is_built(settings, message):
    with pytest.raises(UserError, match=message):
        build(**settings)


def test_an_episode_matches_stock_gymnasium():
    ours, stock = build("Pendulum-v1", success="truncated"), gymnasium.make("Pendulum-v1")
    ours.reset(3)
    stock.reset(seed=3)
    for action in np.linspace(-2, 2, 20, dtype=np.float32)[:, None]:
        ours.step(action)
        np.testing.assert_array_equal(ours.observe(["state"])["state"], stock.step(action)[0])
    assert ours.render().shape == (500, 500, 3)


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    (tmp_path / "own_envs.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_envs", None)
    gymnasium.registry.pop("Own-v0", None)


@pytest.mark.usefixtures("own_module")
def test_only_the_user_decides_what_is_imported(tmp_path, monkeypatch, refused):
    (tmp_path / "conf/task").mkdir(parents=True)
    (tmp_path / "conf/task/own.yaml").write_text("env: {name: gymnasium, id: Own-v0, success: truncated}")
    data = write_zarr("own.zarr", {"state": np.eye(20, 3), "action": np.eye(20, 1)}, [10, 20])
    train = ["train", "--config-dir", "conf", "task=own", f"data.path={data}", "run_dir=run", *TINY]
    assert "DIFFPOLICY_IMPORT=MODULE" in refused(*train, "eval.episodes=1")
    monkeypatch.setenv("DIFFPOLICY_IMPORT", "own_envs")
    assert main(train) == 0
    evaluate = ["eval", "checkpoint=run", "eval.episodes=3", "eval.videos=0"]
    assert main([*evaluate, "eval.processes=2", "output_dir=scores"]) == 0
    episodes = json.loads((tmp_path / "scores/results.json").read_text())["episodes"]
    assert [(episode["steps"], episode["success"]) for episode in episodes] == [(4, True)] * 3

    monkeypatch.delenv("DIFFPOLICY_IMPORT")
    del sys.modules["own_envs"]
    path = newest_checkpoint(tmp_path / "run") / "policy/config.json"
    saved = json.loads(path.read_text())
    for change in ({"id": "own_envs:Own-v0"}, {"kwargs": {"inner": [{"env_id": "own_envs:Own-v0"}]}}):
        path.write_text(json.dumps(saved | {"env": saved["env"] | change}))
        assert "never import code" in refused(*evaluate)
        assert "own_envs" not in sys.modules


def test_a_workers_refusal_reaches_the_caller():
    with closing(EnvPool({"name": "gymnasium", "id": "Absent-v0"}, {}, 2)) as pool:  # noqa: SIM117
        with pytest.raises(UserError, match="no environment 'Absent-v0'"):
            pool.reset({1: 0})
