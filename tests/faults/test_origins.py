"""Positions of 5,400,000 that move by 0.5 give the policy that the same motion gives near zero."""

from pathlib import Path

import numpy as np
import pytest

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.data.formats import open_source
from diffpolicy.data.io.recorder import Recorder
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.deploy.session import Session
from diffpolicy_client import ChunkAgent, Limits
from tests.data.reading import dataset, whole
from tests.data.writers import write_buffer, write_npz
from tests.faults.arm import SMALL, arm, refusal, train
from tests.helpers import make_policy

ORIGIN = np.array([5_400_000, 0, -410_000, 0, 0, 0])
# In 1024ths, so that adding the origin and taking it off again is exact.
NEAR = [{key: np.round(values * 5) / 1024 for key, values in each.items()} for each in arm(4)]
FAR = [{key: values + ORIGIN for key, values in each.items()} for each in NEAR]
STATES = NEAR[0]["state"][:12]
same = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    return [make_policy(write_npz(folder / name, each), *SMALL) for name, each in (("near", NEAR), ("far", FAR))]


def run(act, origin, **more):
    return (
        np.array([act({"state": state + origin} | {k: v + origin for k, v in more.items()}) for state in STATES])
        - origin
    )


def test_every_way_to_run_it_keeps_the_motion(policies):
    def results(policy, origin):
        limits = Limits(origin - 0.1, origin + 0.2)
        session, history = Session(policy, 0, limits), np.stack([STATES[: policy.n_obs_steps]])
        return [
            policy.predict({"state": history + origin, "previous_action": history + origin}, seed=0) - origin,
            run(policy.agent(0).act, origin),
            run(policy.agent(0).act, origin, previous_action=STATES[3]),
            run(RealTimeAgent(policy, 0, latency=1, limits=limits).act, origin),
            run(lambda now: session.infer(now)["actions"][0], origin, **{"diffpolicy/last_action": STATES[3]}),
        ]

    for near, far in zip(results(policies[0], 0), results(policies[1], ORIGIN), strict=True):
        assert np.ptp(near[..., 0]) > 0.005
        np.testing.assert_allclose(far, near, atol=1e-6)


def test_recordings_are_in_the_robots_own_numbers(policies):
    recorder = Recorder(Path("trials"), 30, {})
    agent, plain = (
        ChunkAgent(Session(policies[1], 0, recorder=recorder), 0, 0, "plain"),
        Session(policies[1], 0, recorder=recorder),
    )
    sent = [run(agent.act, ORIGIN), run(lambda now: plain.infer(now)["actions"][0], ORIGIN)]
    agent.end_episode()
    plain.end_episode()
    recorder.close()
    for episode in (0, 1):
        same(whole(open_source("trials"), "state", episode), STATES + ORIGIN)
        same(whole(open_source("trials"), "action", episode) - ORIGIN, sent[episode])


def test_the_run_resumes_and_is_scored_and_float32_elsewhere_is_refused(refused):
    train(write_buffer(Path("d.zarr"), FAR), "train.stop_at=1")
    assert main(["train", "resume=run"]) == 0
    assert 0 < diffpolicy.evaluate("run")["action_error"] < 1
    assert "loses the motion" in refused("export", "run")
    elsewhere = [{key: values + ORIGIN[::-1] for key, values in each.items()} for each in FAR]
    assert "lost in float32" in refusal(write_npz(Path("e"), elsewhere), "init_from=run")


def test_so_are_an_action_in_parts_and_integer_ticks_kept():
    ticks = [
        {"action.a": e["action"][:, :2], "action.b": e["action"][:, 2:], "state": (1024 * e["state"]).astype(int)}
        for e in FAR
    ]
    source = dataset(ticks).source
    for key, stored in (("action.b", ticks[0]["action.b"]), ("state", ticks[0]["state"])):
        same(np.diff(whole(source, key, 0).astype("f4"), axis=0), np.diff(stored, axis=0))
