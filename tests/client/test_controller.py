from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diffpolicy.robot import ActionColumn, RobotSpec
from diffpolicy_client import Controller, Limits

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
JOINS = st.sampled_from(["plain", "blend", "rtc"])
FOLLOWED = {"state": ("joints", 0), "gain": 2.0, "offset": 1.0, "tolerance": 0.1}


def controller_for(executed, planned, latency=0, join="plain", columns=({},), join_steps=0, n_obs_steps=1):
    robot = RobotSpec(columns=[ActionColumn(name=str(number), **each) for number, each in enumerate(columns)])
    about = {"n_obs_steps": n_obs_steps, "n_action_steps": executed, "max_action_steps": planned}
    about |= {"robot": robot.model_dump(mode="json"), "action_dim": len(columns), "join_steps": join_steps}
    controller = Controller(about, latency, join)
    controller.observe({"joints": np.zeros(1)})
    return controller


def run(controller, plan, steps=40):
    """The commands, and for each what the newest chunk had planned. `plan(step, length)` gives a chunk."""
    commands, planned, asked, newest = [], [], None, None
    while len(commands) < steps:
        if controller.must_receive:
            newest = asked
            controller.receive(newest[1])
        elif controller.should_ask:
            asked = len(commands), plan(len(commands), controller.ask().steps)
        else:
            planned.append(newest[1][len(commands) - newest[0]])
            commands.append(controller.next_command())
    return np.array(commands), np.array(planned)


@st.composite
def timings(draw):
    """The first four arguments of `controller_for`."""
    planned = draw(st.integers(2, 16))
    return draw(st.integers(1, planned)), planned, draw(st.integers(0, planned // 2)), draw(JOINS)


def play(controller, steps):
    return [float(controller.next_command()[0]) for _ in range(steps)]


def started(join, first_chunk, latency=None):
    controller = controller_for(4, len(first_chunk), latency, join)
    controller.ask()
    controller.receive(np.array(first_chunk, np.float32)[:, None])
    return controller


@pytest.mark.parametrize(("join", "expected"), [("plain", [0, 1, 1, 1]), ("blend", [0, 1 / 3, 2 / 3, 1])])
def test_zeros_give_way_to_ones_that_overlap_by_four_steps(join, expected):
    controller = started(join, [0] * 8)
    before = play(controller, 4)
    controller.ask()
    controller.receive(np.ones((8, 1), np.float32))
    assert before[-1:] + play(controller, 3) == pytest.approx(expected)


def test_a_chunk_two_steps_late_loses_its_first_two_actions():
    controller = started("plain", [0] * 8)
    play(controller, 4)
    controller.ask()
    assert play(controller, 2) == [0, 0]
    controller.receive(np.arange(10, 18)[:, None])
    assert play(controller, 2) == [12, 13]
    assert controller.chunk_starts == [0, 6]


def test_real_time_chunking_commits_what_will_run_and_a_little_more():
    controller = started("rtc", range(12), latency=3)
    play(controller, 4)
    order = controller.ask()
    assert (order.steps, order.committed[:, 0].tolist(), order.latency) == (12, [4, 5, 6, 7], 3)


@pytest.mark.parametrize(("latency", "interval"), [(0, 8), (3, 5), (5, 6), (9, 8)])
def test_latency_brings_the_next_request_forward(latency, interval):
    controller = controller_for(8, 30, latency, "rtc")
    controller.ask()
    controller.receive(np.zeros((30, 1)))
    for _ in range(interval):
        assert not controller.should_ask
        controller.next_command()
    assert controller.should_ask


def test_the_expected_latency_is_the_longest_of_late_and_rises_after_a_wait():
    controller, expected = started("rtc", range(12)), []
    for delay, waited in [(2, False), (1, False), (1, True), (3, False)]:
        controller.ask()
        play(controller, delay)
        controller.receive(np.zeros((12, 1)), waited)
        expected.append(controller.expected_latency)
    assert expected == [2, 2, 6, 3]


@quick
@given(st.data(), st.integers(1, 16), JOINS, st.booleans())
def test_every_action_runs_at_the_step_it_was_planned_for(data, reach, join, fixed):
    latency = data.draw(st.integers(0, reach // 2)) if fixed else None
    controller, step, asked, arrival = (
        controller_for(data.draw(st.integers(1, reach)), reach, latency, join),
        0,
        None,
        None,
    )
    length = 0
    while step < 40:
        if controller.must_receive or step == arrival:
            assert not fixed or step == 0 or step - asked == latency  # no pause, and no chunk early
            controller.receive(np.arange(asked, asked + length, dtype=float)[:, None])
            arrival = None
        elif controller.should_ask:
            length = controller.ask().steps
            asked, arrival = step, None if fixed else step + data.draw(st.integers(1, 20))
        else:
            assert controller.next_command()[0] == step
            step += 1


@quick
@given(st.lists(st.floats(-100, 100), min_size=1, max_size=8), st.floats(-2, 3), st.floats(0.01, 5))
def test_held_actions_keep_the_limits_and_other_columns_are_free(values, last, max_step):
    limits = Limits([-2, -np.inf], [3, np.inf], [max_step, np.inf])
    actions = np.array([values, values]).T

    def hold(actions):
        return np.array([*accumulate(actions, lambda sent, now: limits.hold(now, sent), initial=np.full(2, last))][1:])

    held = hold(actions)
    assert held[:, 0].min() >= -2 and held[:, 0].max() <= 3
    assert np.abs(np.diff(held[:, 0], prepend=last)).max() <= max_step + 1e-9
    assert held[:, 1].tolist() == actions[:, 0].tolist() == values
    np.testing.assert_array_equal(hold(held), held)


@quick
@given(timings(), st.integers(0, 12), st.integers(0, 999), st.sampled_from([0.1, 10, 1e6]))
def test_commands_keep_their_range_speed_and_values_whatever_is_planned(timing, join_steps, seed, scale):
    bounds, random = {"low": -2, "high": 3, "max_step": 0.5}, np.random.default_rng(seed)
    columns = [{"kind": "position", **bounds, **FOLLOWED}]
    columns += [{"kind": kind, **bounds} for kind in ("increment", "velocity", "gripper", "unknown")]
    columns += [{"kind": "position", "wrap": (360, 180), "max_step": 5}, {"kind": "discrete", "values": [-1, 0, 4]}]
    controller = controller_for(*timing, columns, join_steps)
    commands, _ = run(controller, lambda step, length: scale * random.normal(size=(length, len(columns))))
    bounded, angle, discrete = commands[:, :5], commands[:, 5], commands[:, 6]
    assert bounded.min() >= -2 and bounded.max() <= 3
    assert np.abs(np.diff(bounded, axis=0)).max() <= 0.5 + 1e-5
    assert abs(commands[0, 0] - 1) <= 0.1 + 0.5 + 1e-5  # from where the joint is
    assert angle.min() >= 0 and angle.max() <= 360
    assert np.abs((np.diff(angle) + 180) % 360 - 180).max() <= 5 + 1e-3
    assert set(discrete) <= {-1, 0, 4}


@quick
@given(timings(), st.integers(0, 12), st.integers(0, 999))
def test_grippers_velocities_and_discrete_columns_are_never_joined_blended_or_held_back(timing, join_steps, seed):
    columns = [{"kind": kind, **FOLLOWED} for kind in ("gripper", "velocity")]
    columns += [{"kind": "discrete", "values": list(range(9))}, {"kind": "position", **FOLLOWED}]
    random, controller = np.random.default_rng(seed), controller_for(*timing, columns, join_steps)
    commands, planned = run(controller, lambda step, length: random.integers(9, size=(length, 4)).astype(np.float32))
    np.testing.assert_array_equal(commands[:, :3], planned[:, :3])


@quick
@given(st.integers(0, 12), st.integers(0, 999), st.integers(2, 11))
def test_a_change_in_the_plan_shows_at_once_and_the_gap_closes_in_time(join_steps, seed, turn):
    random = np.random.default_rng(seed)
    first, second, change = random.normal(size=(3, 16, 1))
    change[:turn] = 0

    def commands(chunk):
        controller = controller_for(16, 16, columns=[{"kind": "position"}], join_steps=join_steps)
        return controller.commands(first)[-1], controller.commands(chunk)

    (last, usual), (_, changed) = commands(second), commands(second + change)
    np.testing.assert_allclose(changed - usual, change, atol=1e-5)
    np.testing.assert_allclose(usual[join_steps:], second[join_steps:], atol=1e-5)
    unbroken = last + second[1] - second[0]
    np.testing.assert_allclose((usual[0] - unbroken) * (join_steps + 1), second[0] - unbroken, atol=1e-4)


def test_the_history_starts_with_the_first_observation_and_a_key_that_is_left_out_keeps_its_value():
    controller = controller_for(4, 8, n_obs_steps=3)
    controller.observe({"joints": np.ones(1)})
    assert [each["joints"][0] for each in controller.history] == [0, 0, 1]
    controller.observe({})
    assert [each["joints"][0] for each in controller.history] == [0, 1, 1]


def test_what_may_be_a_joint_or_a_gripper_is_joined_within_a_waypoint():
    controller = controller_for(8, 8, columns=[{"kind": "unknown", **FOLLOWED}, {"kind": "unknown"}], join_steps=8)
    controller.commands(np.ones((8, 2)))
    assert controller.commands(np.full((8, 2), 4.0))[:4].T.tolist() == [[2, 3, 4, 4], [4, 4, 4, 4]]
