"""A `task=auto` policy goes on from the commands before each chunk, whoever keeps them."""

from collections import deque

import numpy as np
import pytest

from diffpolicy.cli.main import main
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.deploy.commands import Commands
from diffpolicy.deploy.session import Session
from diffpolicy.policy.io.storage import save_policy
from diffpolicy_client import Client, Limits
from tests.deploy.arm import HOME, follow, policy_for
from tests.serving import serving

same = np.testing.assert_array_equal
CHUNK = 20
AUTO = [
    "recipe=auto",
    "process.noise_scale=0",
    "continuity.steps=12",
    "policy.horizon=32",
    f"policy.n_action_steps={CHUNK}",
]


@pytest.fixture(scope="module")
def policy(arm):
    policy = policy_for(arm, *AUTO)
    assert (policy.n_obs_steps, policy.n_action_steps, len(policy.spec.continuity.columns)) == (3, CHUNK, 3)
    return policy


def drive(act, steps=65, start=HOME, limit=None):
    """The commands of a closed loop. A `limit` changes each, and the agent is told."""
    state, commands = start, []
    for _ in range(steps):
        told = {"previous_action": commands[-1]} if limit and commands else {}
        action = act({"state": state, **told})
        commands.append(limit(action) if limit else action)
        state = follow(state, commands[-1])
    return np.array(commands)


def by_hand(predict, steps=CHUNK):
    """An agent as the manual describes one, which runs `steps` of each chunk."""
    states, commands, queue = deque(maxlen=3), deque([np.full(3, np.nan, np.float32)] * 3, maxlen=3), deque()

    def act(observation):
        states.extend([observation["state"]] * (1 if states else 3))
        commands[-1] = observation.get("previous_action", commands[-1])
        if not queue:
            queue.extend(predict({"state": np.array([states]), "previous_action": np.array([commands])})[0][:steps])
        commands.append(queue.popleft())
        return commands[-1]

    return act


def broker(session, steps, extra=lambda: {}):
    """As openpi's: one observation for each chunk, of which it runs `steps`."""
    queue = deque()

    def act(observation):
        if not queue:
            queue.extend(session.infer(observation | extra())["actions"][:steps])
        return queue.popleft()

    return act


@pytest.mark.parametrize("limit", [None, lambda action: action.clip(HOME - 3, HOME + 3)])
def test_every_agent_gives_the_same_actions_before_and_after_a_reset(policy, limit):
    expected = drive(by_hand(policy.predict), limit=limit)
    with serving(policy) as address, Client(address) as client:
        for agent in (policy.agent(), client.agent(), RealTimeAgent(policy, latency=0, join="plain")):
            drive(agent.act, steps=7, start=HOME + 9)
            agent.reset()
            same(drive(agent.act, limit=limit), expected)


def test_the_commands_matter(policy):
    forgetful = drive(by_hand(lambda obs: policy.predict({"state": obs["state"]})))
    assert np.abs(forgetful - drive(policy.agent().act))[CHUNK:].max() > 0.1


def test_the_first_chunk_sets_off_from_the_joints_or_from_a_given_command(policy):
    for start in (HOME - 10, HOME + 10):
        assert np.abs(policy.agent().act({"state": start}) - start).max() < 0.5
        remote = RealTimeAgent(policy)
        remote.reset(last_action=start)
        for action in (remote.act({"state": HOME}), policy.agent().act({"state": HOME, "previous_action": start})):
            assert np.abs(action - start).max() < 0.5


@pytest.mark.parametrize("join", ["plain", "blend", "rtc"])
def test_real_time_agents_agree_and_keep_the_demonstrated_speed(policy, join):
    with serving(policy) as address, Client(address) as client:
        local, remote = drive(RealTimeAgent(policy, 0, 4, join).act), drive(client.real_time_agent(0, 4, join).act)
    same(local, remote)
    same(local[:CHUNK], drive(policy.agent().act)[:CHUNK])
    assert (np.abs(np.diff(local, axis=0)) <= 1.501 * np.array(policy.spec.action_columns.max_step)).all()


def test_a_servers_limits_are_what_the_next_chunk_goes_on_from(policy):
    limits = Limits(HOME - 3, HOME + 3)
    expected = drive(policy.agent().act, limit=lambda action: action.clip(HOME - 3, HOME + 3))
    assert np.abs(expected - HOME).max() == 3
    same(drive(RealTimeAgent(policy, latency=0, join="plain", limits=limits).act), expected)


def test_the_export_gives_the_agents_actions(policy, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    save_policy(policy, tmp_path / "policy")
    assert main(["export", "policy"]) == 0
    graph, noise = onnxruntime.InferenceSession("policy.onnx"), np.zeros((1, policy.horizon, 3), np.float32)
    exported = drive(by_hand(lambda obs: graph.run(None, obs | {"noise": noise})[0]))
    np.testing.assert_allclose(exported, drive(policy.agent().act), atol=0.01)


@pytest.fixture(scope="module")
def for_brokers(arm):
    return policy_for(arm, *AUTO, "policy.encoded_steps=1")


@pytest.mark.parametrize("steps", [CHUNK, 10, 1])
def test_a_client_that_names_its_last_command_may_run_any_part_of_a_chunk(for_brokers, steps):
    sent = []
    act = broker(Session(for_brokers, 0), steps, lambda: {"diffpolicy/last_action": sent[-1]} if sent else {})
    commands = drive(lambda observation: sent.append(act(observation)) or sent[-1])
    same(commands, drive(by_hand(for_brokers.predict, steps)))


@pytest.mark.parametrize("start", [HOME, HOME - 20])
def test_a_client_that_says_nothing_and_runs_whole_chunks_gets_the_agents_actions(for_brokers, start):
    same(drive(broker(Session(for_brokers, 0), CHUNK), start=start), drive(for_brokers.agent().act, start=start))


@pytest.mark.parametrize("steps", [5, 1])
def test_a_client_that_says_nothing_and_runs_part_of_a_chunk_does_not_leap_to_its_end(for_brokers, steps, monkeypatch):
    def error():
        return np.abs(drive(broker(Session(for_brokers, 0), steps), start=HOME - 20) - told).max()

    told = drive(by_hand(for_brokers.predict, steps), start=HOME - 20)
    followed = error()
    monkeypatch.setattr(Commands, "_count_run", lambda *arguments: CHUNK)
    assert followed < error() / 4


def test_a_robot_that_is_put_back_without_a_reset_starts_from_where_it_is(for_brokers):
    session = Session(for_brokers, 0)
    drive(broker(session, CHUNK), steps=2 * CHUNK)
    same(drive(broker(session, CHUNK), start=HOME - 25), drive(for_brokers.agent().act, start=HOME - 25))


def test_after_a_takeover_the_policy_goes_on_from_the_persons_commands(policy):
    agent = RealTimeAgent(policy, latency=2)
    drive(agent.act, steps=5)
    for step in range(4):
        agent.intervene({"state": HOME - 10}, HOME - 12 - step / 10)
    assert np.abs(agent.act({"state": HOME - 10}) - (HOME - 12.3)).max() < 0.5
