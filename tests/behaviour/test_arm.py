"""An arm that reaches, grasps and lifts does what was demonstrated, whoever drives it."""

import numpy as np
import pytest

from diffpolicy.deploy import RealTimeAgent
from tests.behaviour.plants import FPS, drive, ease, episode, fastest, follow, hold, roughness, trained

HOME, LIFT = np.array([0.0, 0.0, 0.0]), np.array([0.0, -0.6, 0.4])
PARKED, SCALE = 0.3, 1.4


def new_goal(random):
    return random.uniform([-0.6, 0.7, 0.5], [0.6, 1.1, 0.9])


def scaled(state, command):
    """The joints' commands are radians / 1.4. The last joint is parked, and its reading creeps."""
    return np.r_[follow(state[:4], command * [SCALE, SCALE, SCALE, 1]), state[4] + 1e-5]


def pick(random):
    """The demonstrator dawdles for up to 3 s. The gripper goes from 1 to 0 in 0.2 s, and then the arm lifts."""
    goal, wait, reach = new_goal(random), random.integers(90), random.integers(45, 60)
    arm = np.vstack([hold(HOME, wait), ease(HOME, goal, reach), hold(goal, 9), ease(goal, goal + LIFT, 40)])
    arm = np.vstack([arm, hold(arm[-1], 20)])
    gripper = np.interp(np.arange(len(arm)), [wait + reach, wait + reach + 6], [1, 0]) ** random.uniform(0.9, 1.1)
    return episode(np.column_stack([arm / SCALE, gripper]), [*HOME, 1, PARKED], scaled, goal=goal)


@pytest.fixture(scope="module")
def picks():
    random = np.random.default_rng(0)
    return [pick(random) for _ in range(40)]


@pytest.fixture(scope="module")
def policy(picks, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("picks"))
        return trained(picks, steps=600)


def agents(policy, seed):
    return [policy.agent(seed), RealTimeAgent(policy, seed, latency=3)]


def run(agent, goal, start=(*HOME, 1, PARKED), steps=160):
    return drive(agent, start, steps, lambda step, state: {"goal": goal}, scaled)


@pytest.mark.parametrize("seed", range(4))
def test_it_gets_going_and_the_gripper_closes_quickly_and_fully_before_the_lift(policy, seed):
    goal = new_goal(np.random.default_rng(100 + seed))
    for agent in agents(policy, seed):
        commands, states = run(agent, goal)
        gripper = commands[:, 3]
        closing, closed = np.argmax(gripper < 0.85), np.argmax(gripper < 0.15)
        assert 0 < closing < 80
        assert 0 < closed - closing <= 7
        assert np.abs(states[closed, :3] - goal).max() < 0.08
        assert np.abs(states[-1, :3] - goal - LIFT).max() < 0.1
        assert 0 <= gripper.min() < 0.02
        assert 0.98 < gripper.max() <= 1


@pytest.mark.parametrize("joints", [(0, 0, 0), (0, -0.8, 0), (-1.4, 0, 0), (0.5, 0.9, 0.2)])
def test_the_first_commands_are_a_ramp_from_wherever_the_joints_are(policy, picks, joints):
    for agent in agents(policy, 0):
        commands, _ = run(agent, np.array([0.3, 0.9, 0.7]), (*joints, 1, PARKED), steps=30)
        steps = np.abs(np.diff(commands[:, :3], axis=0, prepend=[np.divide(joints, SCALE)]))
        assert (steps <= 1.51 * fastest(picks)[:3]).all()


def test_a_parked_joint_that_is_slightly_off_changes_nothing(policy):
    goal = np.array([0.3, 0.9, 0.7])
    usual, off = (run(policy.agent(0), goal, (*HOME, 1, PARKED + error))[0] for error in (0, 0.0015))
    np.testing.assert_array_equal(usual, off)


def test_a_state_of_exactly_zero_at_home_raises_no_alert(policy):
    run(policy.agent(0, strict=True), np.array([0.3, 0.9, 0.7]), steps=100)


def reaches(count, rate):
    """Smooth, with no gripper: out to a goal in 2 s, and on to its mirror image in 2 more."""
    random, episodes = np.random.default_rng(0), []
    for goal in (new_goal(random) for _ in range(count)):
        path = np.vstack([ease(HOME + 0.2, goal, 2 * rate), ease(goal, goal * [-1, 1.6, 0.3], 2 * rate)])
        episodes.append(episode(path, HOME + 0.2, lagging(rate), goal=goal))
    return episodes


def lagging(rate):
    return lambda joints, targets: targets + (joints - targets) * 0.5 ** (FPS / rate)


def reach(policy, goal, rate, seed=0):
    return drive(policy.agent(seed), HOME + 0.2, 4 * rate, lambda step, state: {"goal": goal}, lagging(rate))[0]


def assert_same_motion(commands, demonstrated, rate):
    """All along the same path, of about 2.5 rad, and at about the same pace."""
    distances = np.linalg.norm(commands[:, None] - demonstrated, axis=-1)
    assert max(distances.min(0).max(), distances.min(1).max()) < 0.1
    assert abs(distances[rate].argmin() - rate) < 0.3 * rate
    assert np.linalg.norm(commands[-1] - demonstrated[-1]) < 0.1


def test_commands_are_as_smooth_as_smooth_demonstrations():
    episodes = reaches(60, FPS)
    policy = trained(episodes[:50], steps=1000)
    ours = [reach(policy, each["goal"][0], FPS, seed) for seed, each in enumerate(episodes[50:])]
    theirs = [each["action"] for each in episodes[50:]]
    assert np.mean([*map(roughness, ours)]) <= 1.2 * np.mean([*map(roughness, theirs)])
    for commands, demonstrated in zip(ours, theirs, strict=True):
        assert_same_motion(commands, demonstrated, FPS)
    for each in episodes[50:53]:  # long after the demonstrations have ended, it is still where they did
        later, _ = drive(policy.agent(0), HOME + 0.2, 15 * FPS, lambda *_, own=each: {"goal": own["goal"][0]})
        assert np.linalg.norm(later[-1] - each["action"][-1]) < 0.1


def test_at_200_hz_the_motion_is_the_same_and_a_missing_rate_changes_nothing():
    episodes = reaches(34, 200)
    policy = trained(episodes[:30], steps=600, fps=200)  # as long as at 30 Hz
    assert policy.horizon == 16
    assert 0.2 < policy.n_action_steps / 200 < 0.5
    for each in episodes[30:]:
        assert_same_motion(reach(policy, each["goal"][0], 200), each["action"], 200)
    with_rate, without = (trained(episodes[:30], steps=3, fps=fps) for fps in (200, None))
    np.testing.assert_array_equal(*(reach(each, episodes[0]["goal"][0], 200) for each in (with_rate, without)))


def test_both_ways_round_an_obstacle_are_taken_and_never_their_average():
    random, episodes = np.random.default_rng(0), []
    for number in range(40):
        forward = ease(np.zeros(1), [random.uniform(0.95, 1.05)], random.integers(80, 100))
        aside = (1 if number % 10 < 7 else -1) * random.uniform(0.25, 0.35) * np.sin(np.pi * forward / forward[-1])
        start = 0.01 * random.normal(size=2)
        episodes.append(episode(start + np.hstack([forward, aside]), start))
    policy = trained(episodes, steps=600)
    paths = [drive(policy.agent(seed), 0.01 * random.normal(size=2), 80)[1] for seed in range(60)]
    sides = np.array([path[np.argmax(path[:, 0] > 0.5), 1] for path in paths])
    assert np.abs(sides).min() > 0.12
    assert 8 <= (sides < 0).sum() <= 28
