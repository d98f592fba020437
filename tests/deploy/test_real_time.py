import threading

import numpy as np
import pytest
import torch

from diffpolicy import UserError
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.deploy.session import Session
from diffpolicy.envs.pusht.env import PushT
from diffpolicy.evaluation.rollout import Episode, roll_out
from diffpolicy.evaluation.smoothness import jumps
from diffpolicy.robot import RobotSpec
from diffpolicy_client import ChunkAgent, Client
from tests.helpers import make_policy
from tests.serving import serving

STATE = {"state": [256, 400, 200, 300, 0.5]}


@pytest.fixture(scope="module")
def policy(pusht):
    return make_policy(pusht, "task=pusht_state", "recipe=best", "process.noise_scale=1")


@pytest.mark.parametrize("join", ["plain", "blend", "rtc"])
def test_simulated_latency_goes_as_the_local_and_the_remote_agent_do(policy, join):
    episodes = roll_out(policy, {"name": "pusht", "max_steps": 18}, range(3), n_envs=2, latency=3, join=join)
    assert episodes[1].chunk_starts == [0, 7, 11, 15]
    env = PushT()
    env.reset(1)
    with serving(policy) as address, Client(address) as client:
        agents = RealTimeAgent(policy, 1, 3, join), client.real_time_agent(1, 3, join)
        for action in episodes[1].actions:
            local, remote = (agent.act(env.observe(["state"])) for agent in agents)
            np.testing.assert_array_equal(local, remote)
            np.testing.assert_allclose(local, action, atol=0.01)
            env.step(action)


@pytest.mark.parametrize("options", [[], ["process.sampler=ddpm"], ["process=flow"]])
def test_committed_actions_come_back_in_a_new_frame_and_sway_the_rest(pusht, options):
    policy = make_policy(pusht, "task=pusht_state", "recipe=best", "policy.bounded=false", *options)
    session, start = Session(policy, seed=0), {"diffpolicy/reset": True}
    committed = session.infer({"state": [250, 395, 205, 290, 0.4]})["actions"][:4] * 0.5 + [128, 200]
    free = session.infer(STATE | start)["actions"]
    held = session.infer(STATE | start | {"diffpolicy/committed": committed, "diffpolicy/latency": 3})["actions"]
    np.testing.assert_allclose(held[:3], committed[:3], atol=0.01)
    assert np.abs(free[:3] - committed[:3]).max() > 1
    assert np.abs(held[3] - committed[3]).max() > 0.01
    assert np.abs(held[4:] - free[4:]).max() > 0.1


def test_the_robot_keeps_moving_while_the_policy_thinks_and_drops_stale_actions(policy):
    class Slow(Session):
        """Plans 100, 101, ... and then 200, 201, ..., each when it is allowed to."""

        allowed, chunks = threading.Semaphore(1), 0

        def infer(self, request):
            assert self.allowed.acquire(timeout=60)
            self.chunks += 1
            return {"actions": np.tile(100.0 * self.chunks + np.arange(15)[:, None], 2)}

    planner = Slow(policy, seed=0)
    planner.metadata["robot"] = RobotSpec.unknown(2).model_dump()  # it leaps far beyond the demonstrated speed
    agent = ChunkAgent(planner, seed=0, latency=None, join="plain")
    assert [agent.act(STATE)[0] for _ in range(7)] == list(range(100, 107))  # asks at step 5
    planner.allowed.release()
    agent._reply.result()
    assert [agent.act(STATE)[0] for _ in range(13)] == list(range(202, 215))  # asks at step 8
    assert agent.pauses == 0
    threading.Timer(0.2, planner.allowed.release).start()
    assert agent.act(STATE)[0] == 312
    planner.allowed.release(10)


def test_a_reset_drops_frames_queued_actions_and_the_chunk_in_flight(policy):
    agent, reused = RealTimeAgent(policy, seed=0, latency=3), torch.zeros(5)

    def episode():
        return [agent.act({"state": reused.copy_(torch.tensor(STATE["state"]) + step)}) for step in range(11)]

    first = episode()
    agent.reset()
    np.testing.assert_array_equal(episode(), first)
    fresh = RealTimeAgent(policy, seed=0, latency=3)
    np.testing.assert_array_equal([fresh.act({"state": np.add(STATE["state"], step)}) for step in range(11)], first)


def test_mistakes_are_named_and_a_failed_request_stops_the_agent(policy):
    with pytest.raises(UserError, match="0 to 7 steps"):
        roll_out(policy, {"name": "pusht"}, [0], n_envs=1, latency=8)
    with pytest.raises(UserError, match="plain, blend, rtc"):
        RealTimeAgent(policy, join="smooth")
    agent = RealTimeAgent(policy)
    with pytest.raises(UserError, match="'state' has shape"):
        agent.act({"state": [1, 2]})
    for observation in ({"state": np.full(5, np.nan)}, STATE):
        with pytest.raises(UserError, match="'state' holds a NaN"):
            agent.act(observation)
    agent.reset()
    assert agent.act(STATE).shape == (2,)


def test_jumps_are_measured_apart_at_boundaries_and_within_chunks():
    episode = Episode(0, actions=list(np.array([[0, 0], [0, 1], [3, 5], [3, 7]])), chunk_starts=[0, 2])
    assert jumps([episode]) == (5, 1.5)
    assert jumps([Episode(0, actions=episode.actions[:2], chunk_starts=[0])]) == (None, 1)
