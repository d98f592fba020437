"""A default policy gives the same commands however it is run, and each chunk goes on from the command before it."""

import json
from collections import deque

import numpy as np
import pytest

from diffpolicy.cli.main import main
from diffpolicy.deploy import RealTimeAgent
from diffpolicy.deploy.openpi import SilentClient
from diffpolicy.deploy.session import Session
from diffpolicy.envs import Outcome
from diffpolicy.evaluation.rollout import roll_out
from diffpolicy.policy.io.storage import save_policy
from diffpolicy.registry import ENVS
from diffpolicy.utils.random import new_generator
from diffpolicy_client import Client, Controller, Limits
from tests.recipe.recordings import ARM_ORDER, arm_episodes, auto_trainer
from tests.serving import serving

same = np.testing.assert_array_equal
STEPS, SEED = 100, 3
EPISODES = arm_episodes(frames=150)
START, ELSEWHERE = (EPISODES[0]["state"][frame].astype(np.float32) for frame in (60, 10))
HELD = np.append(START[ARM_ORDER], 0)
NEARBY = HELD - 3, HELD + 3


@pytest.fixture(scope="module")
def policy():
    """Untrained, so that its plans are rough and far from the arm."""
    policy = auto_trainer(EPISODES, data__fps=30).ema.policy
    assert policy.spec.policy.waypoint_stride > 1 and policy.spec.continuity.steps > 0
    assert policy.n_obs_steps == 1 and 3 * policy.n_action_steps < STEPS
    return policy


@pytest.fixture(scope="module")
def with_history():
    policy = auto_trainer(EPISODES, data__fps=30, policy__encoded_steps=2).ema.policy
    assert policy.n_obs_steps == 1 + policy.spec.policy.waypoint_stride > 2
    return policy


@pytest.fixture(params=["policy", "with_history"])
def either(request):
    return request.getfixturevalue(request.param)


class Arm:
    """The recorded arm, as a simulator."""

    obs_shapes = {"state": (5,)}  # noqa: RUF012
    action_dim, fps = 5, 30

    def reset(self, seed, start=START):
        self.state, self.steps = start.copy(), 0

    def step(self, action):
        self.state[ARM_ORDER] += 0.4 * (action[:4] - self.state[ARM_ORDER])
        self.steps += 1
        return Outcome(0.0, False, self.steps == STEPS)

    def observe(self, keys):
        return {key: self.state.copy() for key in keys}


def drive(act, steps=STEPS, start=START, limit=None):
    """The commands of a closed loop. A `limit` changes each, and the agent is told."""
    arm, commands = Arm(), []
    arm.reset(0, start)
    for _ in range(steps):
        told = {"previous_action": commands[-1]} if limit and commands else {}
        action = act(arm.observe(["state"]) | told)
        commands.append(limit(action) if limit else action)
        arm.step(commands[-1])
    return np.array(commands)


def by_hand(policy, steps=None):
    """An agent made from `predict` alone, which runs `steps` of each chunk."""
    history, generator, queue = policy.n_obs_steps, new_generator(SEED), deque()
    states, commands = deque(maxlen=history), deque([np.full(5, np.nan, np.float32)] * history, maxlen=history)

    def act(observation):
        states.extend([observation["state"]] * (1 if states else history))
        commands[-1] = observation.get("previous_action", commands[-1])
        if not queue:
            obs = {"state": np.array([states]), "previous_action": np.array([commands])}
            queue.extend(policy.predict(obs, noise=policy.draw_noise([generator]))[0][:steps])
        commands.append(queue.popleft())
        return commands[-1]

    return act


def broker(server, steps=None, extra=lambda: {}):
    """As openpi's: one observation for each chunk, of which it runs `steps`."""
    queue = deque()

    def act(observation):
        if not queue:
            queue.extend(server.infer(observation | extra())["actions"][:steps])
        return queue.popleft()

    return act


def assert_goes_on_from(action, command, policy):
    """No further than a step of the demonstrations', and the error of the relation between commands and joints."""
    reach = [each.max_step + each.tolerance for each in policy.spec.robot.columns[:4]]
    assert max(reach) < 8
    assert (np.abs(action[:4] - command[:4]) <= np.add(reach, 0.1)).all()


@pytest.mark.parametrize("limit", [None, lambda action: action.clip(*NEARBY)], ids=["free", "limited"])
def test_every_agent_gives_the_same_commands_before_and_after_a_reset(either, limit):
    expected = drive(by_hand(either), limit=limit)
    with serving(either) as address, Client(address) as client:
        for agent in (either.agent(SEED), client.agent(SEED), RealTimeAgent(either, SEED, latency=0, join="plain")):
            drive(agent.act, steps=7, start=ELSEWHERE)
            agent.reset()
            commands = drive(agent.act, limit=limit)
            if limit:  # an agent also limits each step from what it is told, which `predict` hears of once a chunk
                same(commands, drive(either.agent(SEED).act, limit=limit))
            else:
                same(commands, expected)
    assert limit is None or np.abs(commands - drive(either.agent(SEED).act)).max() > 1


@pytest.mark.parametrize(("latency", "join"), [(0, "plain"), (3, "plain"), (3, "blend"), (5, "rtc")])
def test_the_rollout_loop_and_real_time_agents_agree_and_keep_the_demonstrated_speed(
    either, latency, join, monkeypatch
):
    ENVS.names()
    monkeypatch.setitem(ENVS._factories, "arm", Arm)
    (episode,) = roll_out(either, {"name": "arm"}, [SEED], n_envs=1, latency=latency, join=join)
    with serving(either) as address, Client(address) as client:
        same(drive(client.real_time_agent(SEED, latency, join).act), episode.actions)
    same(drive(RealTimeAgent(either, SEED, latency, join).act), episode.actions)
    waited = either.n_action_steps if latency else STEPS
    np.testing.assert_allclose(drive(either.agent(SEED).act)[:waited], episode.actions[:waited], atol=1e-4)
    fastest = np.array(either.spec.action_columns.max_step)
    assert (np.abs(np.diff(episode.actions, axis=0)) <= 1.501 * fastest).all()


@pytest.mark.parametrize("start", [START, ELSEWHERE])
def test_a_broker_that_says_nothing_and_runs_whole_chunks_gets_the_agents_commands(policy, start):
    with serving(policy, SEED) as address, Client(address) as client:
        same(drive(broker(client), start=start), drive(policy.agent(SEED).act, start=start))


def test_the_export_gives_the_agents_commands_through_a_controller(with_history, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    save_policy(with_history, tmp_path / "policy")
    assert main(["export", "policy"]) == 0
    graph, generator = onnxruntime.InferenceSession("policy.onnx"), new_generator(SEED)
    controller = Controller({key: json.loads(text) for key, text in graph.get_modelmeta().custom_metadata_map.items()})

    def act(observation):
        controller.observe(observation)
        if controller.should_ask:
            states = np.array([[each["state"] for each in controller.history]])
            noise = with_history.draw_noise([generator]).numpy()
            controller.receive(graph.run(None, {"state": states, "noise": noise})[0][0])
        return controller.next_command()

    np.testing.assert_allclose(drive(act), drive(with_history.agent(SEED).act), atol=0.01)


def test_the_last_command_moves_only_the_position_targets_of_the_next_chunk(policy):
    low, high = (
        policy.predict({"state": START[None, None], "previous_action": last[None, None]}, seed=0)[0] for last in NEARBY
    )
    assert (high[0, :4] - low[0, :4] > 3).all()
    same(low[:, 4], high[:, 4])


@pytest.mark.parametrize("start", [START, ELSEWHERE])
def test_the_first_chunk_sets_off_from_the_joints_or_from_a_given_command(policy, start):
    held, other = np.append(start[ARM_ORDER], 0), START + ELSEWHERE - start
    assert np.abs(start - other).max() > 20
    assert_goes_on_from(policy.agent(SEED).act({"state": start}), held, policy)
    assert_goes_on_from(policy.agent(SEED).act({"state": other, "previous_action": held}), held, policy)
    agent = RealTimeAgent(policy, SEED)
    agent.reset(last_action=held)
    assert_goes_on_from(agent.act({"state": other}), held, policy)


def test_a_servers_limits_are_what_the_next_chunk_goes_on_from(policy):
    expected = drive(by_hand(policy), limit=lambda action: action.clip(*NEARBY))
    np.testing.assert_allclose(drive(broker(Session(policy, SEED, Limits(*NEARBY)))), expected, atol=1e-4)
    for commands in (expected, drive(RealTimeAgent(policy, SEED, 2, limits=Limits(*NEARBY)).act)):
        assert np.abs(commands - HELD).max() == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize("steps", [None, 10, 1])
def test_a_client_that_names_its_last_command_may_run_any_part_of_a_chunk(policy, steps):
    sent = []
    act = broker(Session(policy, SEED), steps, lambda: {"diffpolicy/last_action": sent[-1]} if sent else {})
    commands = drive(lambda observation: sent.append(act(observation)) or sent[-1])
    same(commands, drive(by_hand(policy, steps)))


@pytest.mark.parametrize("steps", [5, 1])
def test_a_client_that_says_nothing_and_runs_part_of_a_chunk_does_not_leap_to_its_end(policy, steps, monkeypatch):
    def leap():
        return np.abs(np.diff(drive(broker(Session(policy, SEED), steps), start=ELSEWHERE)[:, :4], axis=0)).max()

    followed = leap()
    monkeypatch.setattr(SilentClient, "count_run", lambda self, reply, observation: len(reply))
    assert followed < leap() / 2


def test_a_robot_that_is_put_back_without_a_reset_starts_from_where_it_is(policy):
    session, far = Session(policy, SEED), EPISODES[0]["state"][0].astype(np.float32)
    assert np.abs(drive(broker(session), steps=2 * policy.n_action_steps)[-1, :4] - far[ARM_ORDER]).max() > 20
    assert_goes_on_from(drive(broker(session), steps=1, start=far)[0], far[ARM_ORDER], policy)


def test_after_a_takeover_the_policy_goes_on_from_the_persons_commands(policy):
    agent, command = RealTimeAgent(policy, SEED, latency=2), np.append(ELSEWHERE[ARM_ORDER], 0)
    assert np.abs(drive(agent.act, steps=5)[-1] - command).max() > 20
    for _ in range(4):
        agent.intervene({"state": START}, command)
    assert_goes_on_from(agent.act({"state": START}), command, policy)
