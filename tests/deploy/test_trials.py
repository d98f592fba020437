"""Rollouts are kept as a dataset, and `inspect` says how they went."""

import json
import threading
from contextlib import closing

import numpy as np
import pytest
from scipy.stats import fisher_exact

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.data.formats import open_source
from diffpolicy.data.io import recorder as recorder_module
from diffpolicy.data.io.recorder import Recorder
from diffpolicy.inspection.trials import Trials, compare
from diffpolicy.policy.io.storage import save_policy
from diffpolicy.policy.metadata import names_by_key
from diffpolicy_client import Client
from diffpolicy_client.frames import shrink
from tests.deploy.arm import HOME, JOINTS, observations
from tests.helpers import ROOT, make_policy
from tests.serving import serving

same = np.testing.assert_array_equal
STEPS = observations(seed=9, steps=50)


def recorded(folder, key, episode):
    source = open_source(folder)
    return source.read(key, episode, 0, source.episode_lengths[episode])


@pytest.fixture
def recorder(seeing, tmp_path):
    return Recorder(tmp_path / "trials", seeing.fps, names_by_key(seeing.spec))


def test_an_agents_every_step_is_recorded_with_takeovers_and_outcomes(seeing, recorder, capsys):
    with serving(seeing, session_options={"recorder": recorder}) as address, Client(address) as client:
        agent = client.real_time_agent(latency=2)
        sent = [agent.act(now) for now in STEPS[:11]]
        sent[-1] = sent[-1] + 1
        sent.append(agent.act(STEPS[11] | {"previous_action": sent[-1]}))
        for now in STEPS[12:45]:
            agent.intervene(now, dict(zip(JOINTS, HOME, strict=True)))
        sent += [HOME] * 33 + [agent.act(now) for now in STEPS[45:]]
        agent.end_episode(success=True)
        for outcome in (False, None):
            agent.act(STEPS[0])
            agent.end_episode(outcome)
        agent.act(STEPS[0] | {"success": True})
        agent.act(STEPS[1])
    recorder.close()

    assert open_source("trials").episode_lengths == [50, 1, 1, 2]
    same(recorded("trials", "action", 0), sent)
    same(recorded("trials", "state", 0), [now["state"] for now in STEPS])
    same(recorded("trials", "images.top", 0), [shrink(now["images.top"], (18, 24)) for now in STEPS])
    same(np.flatnonzero(recorded("trials", "intervention", 0)), range(12, 45))
    assert main(["inspect", "trials"]) == 0
    assert "2 of 3: 66.7% (95% interval 20.8% to 93.9%); 1 episode without an outcome" in capsys.readouterr().out
    spec = make_policy("trials", "encoder=small_cnn", "data.val_fraction=0").spec
    assert (spec.fps, spec.action_columns.names, spec.observations.keys()) == (30, JOINTS, STEPS[0].keys())


def test_a_plain_clients_requests_are_recorded_while_the_disk_is_stuck(seeing, recorder, monkeypatch):
    freed, write = threading.Event(), recorder_module._write
    monkeypatch.setattr(recorder_module, "_write", lambda *arguments: freed.wait(60) and write(*arguments))
    with serving(seeing, session_options={"recorder": recorder}) as address, Client(address) as client:
        sent = [client.infer(now | {"intervention": n == 1})["actions"][0] for n, now in enumerate(STEPS[:3])]
        client.infer({"success": True, "diffpolicy/reset": True})
        client.infer(STEPS[0])
        with pytest.raises(diffpolicy.UserError, match="no episode yet"):
            open_source("trials")
        freed.set()
    recorder.close()
    assert open_source("trials").episode_lengths == [3, 1]
    same(recorded("trials", "action", 0), sent)
    same([recorded("trials", key, 0) for key in ("intervention", "success")], [[0, 1, 0], [0, 0, 1]])


def test_a_failed_write_loses_only_its_own_episode_and_a_later_run_adds_to_the_rest(tmp_path):
    step = {"state": HOME, "action": HOME}
    recorder = Recorder(tmp_path / "trials", 30, {})
    recorder.add([step])
    recorder.add([step | {"state": object()}])
    with pytest.raises(diffpolicy.UserError, match="Not all was recorded"):
        recorder.close()
    with closing(Recorder(tmp_path / "trials", 30, {})) as recorder:
        recorder.add([step] * 2)
    assert open_source("trials").episode_lengths == [1, 2]
    for folder, cause in (("trials", "another rate"), (".", "is in use")):
        with pytest.raises(diffpolicy.UserError, match=cause):
            Recorder(tmp_path / folder, 10, {})


def test_simulated_rollouts_are_recorded_as_they_went(pusht, tmp_path, refused):
    policy = make_policy(pusht, "task=pusht_state")
    save_policy(policy, tmp_path / "policy")
    settings = {"eval.episodes": 2, "eval.videos": 0, "env.max_steps": 12, "eval.record": "trials"}
    results = diffpolicy.evaluate("policy", settings)
    assert diffpolicy.inspect("trials")["trials"]["success_interval"] == results["success_interval"]
    agent = policy.agent(results["episodes"][0]["seed"])
    replayed = [agent.act({"state": state}) for state in recorded("trials", "state", 0)]
    np.testing.assert_allclose(replayed, recorded("trials", "action", 0), atol=0.01)
    assert "already holds rollouts" in refused("eval", "checkpoint=policy", "eval.record=trials")


def test_stored_rollouts_open():
    report = diffpolicy.inspect(ROOT / "tests/fixtures/rollouts_v1")
    assert (report["frames"], report["trials"]["successes"], report["trials"]["intervention_share"]) == (4, 1, 0.25)


def test_two_sets_of_trials_are_compared(arm, capsys, refused):
    both = ["inspect", str(arm), "--compare", str(arm), "--successes", *"01234", "--compare-successes"]
    assert main(both) == main([*both, *"012"]) == 0
    assert [line.rpartition(": ")[2] for line in capsys.readouterr().out.splitlines() if "minus" in line] == [
        "the first is better",
        "within noise",
    ]
    assert main([*both, "0", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["comparison"]["estimate"]["mean"] == 0.8
    assert report["sequential"] == {"pairs": 5, "wins": [4, 0], "better": None}
    assert "need outcomes" in refused("inspect", arm, "--compare", arm)
    assert "--successes" in refused("inspect", arm, "--successes", 7)


def test_the_comparison_is_fishers_test_with_newcombes_interval():
    first, second = (Trials([True] * won + [False] * lost, 0, []) for won, lost in ((56, 14), (48, 32)))
    difference = compare(first, second)
    assert difference.p_value == pytest.approx(fisher_exact([[56, 14], [48, 32]]).pvalue)
    assert (difference.estimate.low, difference.estimate.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)
