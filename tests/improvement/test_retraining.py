"""An arm whose few demonstrations reach only for objects near the middle."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.data.formats import open_source
from diffpolicy.data.outcomes import flags_by_episode
from diffpolicy.deploy.server import Server
from diffpolicy.envs import Outcome
from diffpolicy.registry import ENVS
from diffpolicy_client.protocol import RESET
from tests.behaviour.plants import drive, ease, episode, follow, hold
from tests.data import writers
from tests.improvement.test_improve import result_of, tensors

HOME, MIDDLE, STEPS = np.zeros(2), np.array([1.0, 0.5]), 45
ROLLOUTS = {"env.name": "arm", "eval.videos": 0, "eval.processes": 1, "output_dir": None}
BRIEF = {"improve.steps": 150}
OBS = {"state": np.zeros(2), "object": MIDDLE + 0.1}


class Arm:
    obs_shapes = {"state": (2,), "object": (2,)}  # noqa: RUF012
    action_dim, fps = 2, 30

    def reset(self, seed):
        self.now, self.steps = (
            {"state": HOME, "object": MIDDLE + np.random.default_rng(seed).uniform(-0.45, 0.45, 2)},
            0,
        )

    def step(self, action):
        self.now["state"], self.steps = follow(self.now["state"], action), self.steps + 1
        success = bool(self.steps == STEPS and np.linalg.norm(self.now["state"] - self.now["object"]) < 0.06)
        return Outcome(float(success), success, self.steps == STEPS)

    def observe(self, keys):
        return {key: self.now[key].astype(np.float32) for key in keys}


@pytest.fixture(scope="module", autouse=True)
def _simulator():
    ENVS.names()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ENVS._factories, "arm", Arm)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, objects = tmp_path_factory.mktemp("arm"), MIDDLE + np.random.default_rng(1).uniform(-0.2, 0.2, (6, 2))
    paths = [np.vstack([ease(HOME, each, 35), hold(each, 10)]) for each in objects]
    writers.write_npz(folder / "demos", [episode(path, HOME, object=path[-1]) for path in paths])
    diffpolicy.train(
        folder / "demos", {"train.steps": 300, "data.fps": 30, "eval.every": 0, "device": "cpu"}, folder / "run"
    )
    return folder / "run"


@pytest.fixture(scope="module")
def first(source):
    collect(source, source.with_name("plain"), 120)
    diffpolicy.improve(source, BRIEF, source.with_name("first"), source.with_name("plain"))
    return source.with_name("first")


def collect(run, folder, episodes, **settings):
    settings = {"eval.record": folder, "eval.collect": True, "eval.episodes": episodes, "eval.seed": 0} | settings
    return diffpolicy.evaluate(run, ROLLOUTS | settings)


def success_rate(run):
    return diffpolicy.evaluate(run, ROLLOUTS | {"eval.episodes": 100})["success_rate"]


def action_of(run):
    agent = diffpolicy.load(run).agent(0)
    return [agent.act(OBS) for _ in range(10)][-1].tolist()


def flagged(folder, key):
    return sorted(flags_by_episode(open_source(folder), key))


def test_a_candidate_takes_the_sources_place_only_once_it_has_been_tried(source, first, capsys):
    assert result_of(first)["kept_source"]
    assert result_of(first)["more_trials"]["candidate"] >= 20
    assert action_of(first) == action_of(source)
    collect(first, "trials", 200, **{"eval.seed": 1000})
    assert (len(flagged("trials", "candidate")), len(flagged("trials", "exploring"))) == (200, 100)
    improved = diffpolicy.improve(first, BRIEF, "second", "trials")
    output = capsys.readouterr().out
    assert "Adopts    the candidate" in output and "Warning" not in output
    assert action_of("second") == action_of(first / "checkpoints/step_00000001/candidate")
    assert success_rate("second") > success_rate(source) + 0.1
    assert improved.spec == diffpolicy.load(source).spec
    assert len(tensors("second", "state/experience")["starts"]) == 5 + 120 + 200  # one demonstration is held out


def test_outcomes_that_say_nothing_for_the_candidate_keep_the_source(source, first):
    collect(first, "trials", 40, **{"eval.seed": 1000})
    diffpolicy.improve(first, {"improve.steps": 1, "data.successes": list(range(1, 40, 2))}, "second", "trials")
    assert result_of("second")["kept_source"]
    assert action_of("second") == action_of(source)


def test_trials_without_flags_count_for_the_candidate_if_it_is_named(source, first):
    collect(
        candidate := first / "checkpoints/step_00000001/candidate",
        "flagged",
        40,
        **{"eval.collect": False, "eval.seed": 1000},
    )
    episodes = [dict(np.load(path)) for path in Path("flagged/episodes").iterdir()]
    writers.write_npz(Path("trials"), [{k: v for k, v in each.items() if k != "candidate"} for each in episodes])
    for name, checkpoint in {"named": candidate, "unnamed": first}.items():
        diffpolicy.improve(checkpoint, {"improve.steps": 1, "data.successes": list(range(40))}, name, "trials")
    assert (action_of("named"), action_of("unnamed")) == (action_of(candidate), action_of(source))


def test_an_episode_explores_by_its_seed_alone_and_rounds_get_new_seeds(first):
    collect(first, "together", 4)
    collect(first, "alone", 1, **{"eval.seed": 3})
    collect(first / "checkpoints/step_00000001/candidate", "as_it_is", 4, **{"eval.collect": False})
    together, alone, as_it_is = (
        [np.load(path)["action"] for path in Path(name, "episodes").iterdir()]
        for name in ("together", "alone", "as_it_is")
    )
    assert sum(np.allclose(each, alone[0], atol=1e-4) for each in together) == 1
    assert sum(np.allclose(one, other, atol=1e-4) for one in together for other in as_it_is) == 2
    default = {"eval.seed": 100_000}
    assert len({collect(first, name, 1, **default)["episodes"][0]["seed"] for name in "ab"} - {100_000}) == 2


def test_the_server_collects_and_says_which_trials_explored(source, first, monkeypatch, refused):
    def run(server, *arguments):
        session = server._new_session()
        for _ in range(40):
            session.infer(OBS | {RESET: True})
        session.end_episode()

    monkeypatch.setattr(Server, "run", run)
    assert main(["serve", str(first), "--collect", "--record", "trials"]) == 0
    assert len(flagged("trials", "candidate")) == 40
    assert 0 < len(flagged("trials", "exploring")) < 40
    assert main(["serve", str(first), "--record", "plain"]) == 0
    assert not flagged("plain", "candidate") + flagged("plain", "exploring")
    assert "--record DIR" in refused("serve", str(first), "--collect")


def test_demonstrations_that_have_moved_are_asked_for_once(source, first, refused):
    shutil.copytree(source, "copied")
    config, demos = Path("copied/config.yaml"), source.with_name("demos")
    config.write_text(config.read_text().replace(str(demos), "/gone/demos"))
    collect(source, "trials", 10)
    assert "improve.demonstrations=PATH" in refused("improve", "checkpoint=copied", "data.path=trials")
    diffpolicy.improve("copied", {"improve.steps": 2, "improve.demonstrations": demos}, "once", "trials")
    diffpolicy.improve("once", {"improve.steps": 2}, "twice", source.with_name("plain"))
    assert len(tensors("twice", "state/experience")["starts"]) == 5 + 10 + 120


def test_a_candidates_trials_are_not_taken_for_another_policys(source, first, refused):
    collect(first, "trials", 2)
    assert "has none" in refused("improve", f"checkpoint={source}", "data.path=trials")


@pytest.mark.parametrize("in_simulator", [False, True])
def test_later_retraining_does_not_forget_the_corrections(source, in_simulator):
    """Where the object lies far to one side, the operator goes only half of the way."""
    objects = np.array([1.2, 0.15]) + np.random.default_rng(0).uniform(-0.02, 0.02, (4, 2))
    helped = {"intervention": np.ones(STEPS, bool)}
    paths = [np.vstack([ease(HOME, each / 2, 35), hold(each / 2, 10)]) for each in objects]
    writers.write_npz(Path("helped"), [episode(path, HOME, object=2 * path[-1]) | helped for path in paths])
    diffpolicy.improve(source, BRIEF, "corrected", "helped")
    if in_simulator:
        diffpolicy.improve(
            "corrected", BRIEF | {"improve.episodes": 20, "eval.episodes": 2, "env.name": "arm"}, "later"
        )
    else:
        diffpolicy.improve("corrected", BRIEF | {"data.successes": [0]}, "later", source.with_name("demos"))
    agent = diffpolicy.load(f"later/checkpoints/step_00000001/{'policy' if in_simulator else 'candidate'}").agent(0)
    _, states = drive(agent, HOME, STEPS, lambda *_: {"object": objects[0]})
    assert 0.4 < states[-1, 0] / objects[0, 0] < 0.75  # nearer to half of the way than to all of it


def test_practice_in_a_simulator_improves_an_arm_and_resumes_exactly(source):
    practice = BRIEF | {"improve.episodes": 40, "eval.episodes": 60, "eval.processes": 1, "env.name": "arm"}
    assert not diffpolicy.improve(source, practice, "whole").sampler
    assert not result_of("whole")["kept_source"]
    diffpolicy.improve(source, practice | {"improve.stop_at": 1}, "parted")
    diffpolicy.improve(settings={"resume": "parted"})
    for name in ("policy/model", "state/experience"):
        torch.testing.assert_close(tensors("parted", name), tensors("whole", name), rtol=0, atol=0)
