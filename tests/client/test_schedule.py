import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diffpolicy_client import Limits
from diffpolicy_client.schedule import Schedule

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def play(schedule, steps):
    return [float(schedule.pop()[0]) for _ in range(steps)]


def started(join, first_chunk, latency=None):
    schedule = Schedule(4, len(first_chunk), latency, join)
    schedule.ask()
    schedule.receive(np.array(first_chunk, np.float32)[:, None])
    return schedule


@pytest.mark.parametrize(("join", "expected"), [("plain", [0, 1, 1, 1]), ("blend", [0, 1 / 3, 2 / 3, 1])])
def test_zeros_give_way_to_ones_that_overlap_by_four_steps(join, expected):
    schedule = started(join, [0] * 8)
    before = play(schedule, 4)
    schedule.ask()
    schedule.receive(np.ones((8, 1), np.float32))
    assert before[-1:] + play(schedule, 3) == pytest.approx(expected)


def test_a_chunk_two_steps_late_loses_its_first_two_actions():
    schedule = started("plain", [0] * 8)
    play(schedule, 4)
    schedule.ask()
    assert play(schedule, 2) == [0, 0]
    schedule.receive(np.arange(10, 18)[:, None])
    assert play(schedule, 2) == [12, 13]
    assert schedule.chunk_starts == [0, 6]


def test_real_time_chunking_commits_what_will_run_and_a_little_more():
    schedule = started("rtc", range(12), latency=3)
    play(schedule, 4)
    order = schedule.ask()
    assert (order.steps, order.committed[:, 0].tolist(), order.latency) == (12, [4, 5, 6, 7], 3)


@pytest.mark.parametrize(("latency", "interval"), [(0, 8), (3, 5), (5, 6), (9, 8)])
def test_latency_brings_the_next_request_forward(latency, interval):
    schedule = Schedule(8, 30, latency, "rtc")
    schedule.ask()
    schedule.receive(np.zeros((30, 1)))
    for _ in range(interval):
        assert not schedule.should_ask
        schedule.pop()
    assert schedule.should_ask


def test_the_expected_latency_is_the_longest_of_late_and_rises_after_a_wait():
    schedule, expected = started("rtc", range(12)), []
    for delay, waited in [(2, False), (1, False), (1, True), (3, False)]:
        schedule.ask()
        play(schedule, delay)
        schedule.receive(np.zeros((12, 1)), waited)
        expected.append(schedule.expected_latency)
    assert expected == [2, 2, 6, 3]


@quick
@given(st.data(), st.integers(1, 16), st.sampled_from(["plain", "blend", "rtc"]), st.booleans())
def test_every_action_runs_at_the_step_it_was_planned_for(data, reach, join, fixed):
    latency = data.draw(st.integers(0, reach // 2)) if fixed else None
    schedule, step, asked, arrival = Schedule(data.draw(st.integers(1, reach)), reach, latency, join), 0, None, None
    while step < 40:
        if schedule.must_receive or step == arrival:
            assert not fixed or step == 0 or step - asked == latency  # no pause, and no chunk early
            schedule.receive(np.arange(asked, asked + schedule.steps_per_chunk, dtype=float)[:, None])
            arrival = None
        elif schedule.should_ask:
            schedule.ask()
            asked, arrival = step, None if fixed else step + data.draw(st.integers(1, 20))
        else:
            assert schedule.pop()[0] == step
            step += 1


@quick
@given(st.lists(st.floats(-100, 100), min_size=1, max_size=8), st.floats(-2, 3), st.floats(0.01, 5))
def test_held_actions_keep_the_limits_and_other_columns_are_free(values, last, max_step):
    limits = Limits([-2, -np.inf], [3, np.inf], [max_step, np.inf])
    actions = np.array([values, values]).T
    held = limits.hold(actions, np.array([last, last]))
    assert held[:, 0].min() >= -2 and held[:, 0].max() <= 3
    assert np.abs(np.diff(held[:, 0], prepend=last)).max() <= max_step + 1e-9
    assert held[:, 1].tolist() == actions[:, 0].tolist() == values
    np.testing.assert_array_equal(limits.hold(held, np.array([last, last])), held)
