import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diffpolicy.data.problems import Fault
from diffpolicy.inspection import sampling
from diffpolicy.inspection.checks import find_problems
from diffpolicy.inspection.report import make_report, overview
from diffpolicy.inspection.scan import Scan
from diffpolicy.inspection.train_command import plan_training
from tests.inspection.sources import Arrays, moving


def only_problem(arrays):
    (problem,) = find_problems(Scan(Arrays(**arrays)))
    return problem


def test_sound_data_has_no_problems():
    noise = np.random.default_rng(0).normal(size=(3, 100, 4))
    clock = np.tile(np.arange(100) / 30, (3, 1))
    assert find_problems(Scan(Arrays(**moving(), force=noise, timestamp=clock))) == []


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_a_value_that_is_not_finite_is_placed_and_kept_out_of_the_range(value):
    arrays = moving()
    arrays["state"][2, 3, 1] = value
    scan = Scan(Arrays(**arrays))
    assert ["episode demo_2, frame 3, column 1" in problem for problem in find_problems(scan)] == [True]
    assert scan.vectors["state"].range == pytest.approx([1.8, 1.8, 0.9], abs=0.01)
    assert plan_training(scan).bad_episodes == {2}


def test_a_constant_column_goes_by_its_name():
    source = Arrays(**moving())
    source.arrays["action"][..., 2] = 0.5
    source.columns = {"action": ["pan", "tilt", "grip"]}
    assert "'action' is constant in 1 of its 3 columns (grip)" in find_problems(Scan(source))[0]


def test_a_jump_is_placed():
    arrays = moving()
    arrays["state"][1, 40:, 0] += 2
    assert "episode demo_1, frame 40, column 0" in only_problem(arrays)


def test_an_angle_that_wraps_is_seen_beside_columns_in_larger_units():
    arrays = moving()
    arrays["state"] *= 500
    arrays["state"][..., 2] = np.linspace(5, 8, 100) % (2 * np.pi)
    assert "angle wrapping" in only_problem(arrays)


def test_a_resting_joint_that_settles_does_not_jump():
    arrays = moving()
    arrays["state"][..., 2] = np.random.default_rng(0).normal(scale=1e-5, size=(3, 100))
    arrays["state"][:, 0, 2] = 0.002
    assert find_problems(Scan(Arrays(**arrays))) == []


@pytest.mark.parametrize(
    ("gaps", "obs_keys", "bad_episodes"),
    [
        ({1: "absent"}, ["state", "force"], set()),  # training leaves these out by itself
        ({1: Fault("short")}, ["state", "force"], {1}),
        (dict.fromkeys([0, 1], Fault("short")), ["state"], set()),
    ],
)
def test_the_plan_steps_round_the_faults_that_a_reader_declares(gaps, obs_keys, bad_episodes):
    source = Arrays(**moving(), force=moving()["state"] ** 2)
    source.gaps = {"force": gaps}
    plan = plan_training(Scan(source))
    assert (plan.obs_keys, plan.bad_episodes) == (obs_keys, bad_episodes)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(start=st.integers(0, 60), length=st.integers(2, 40))
def test_a_pause_is_found_exactly_when_it_is_long_enough(start, length):
    arrays = moving()
    for values in arrays.values():
        values[1, start : start + length] = values[1, start]
    noise = np.random.default_rng(0).normal(size=(3, 100, 2))
    assert Scan(Arrays(**arrays, force=noise)).idle == [(1, start, start + length)] * (length >= 20)


def test_a_steady_velocity_is_not_idle():
    arrays = moving()
    arrays["action"][1] = 0.5
    assert Scan(Arrays(**arrays)).idle == []


def test_dropped_frames_show_in_the_clock():
    clock = np.tile(1.7e9 + np.arange(100) / 30, (3, 1))
    clock[1, 50:] += 2 / 30
    assert "frame 50 of episode demo_1 comes after 3.0 times" in only_problem(moving() | {"timestamp": clock})


@pytest.mark.parametrize(
    ("shape", "frames", "fault"),
    [
        ((40, 40), 0, "has a blank frame"),
        ((40, 40), np.arange(40), "never changes"),
        ((6, 6, 3), 0, "is black"),
        ((6, 6, 3), np.arange(6)[:, None] * 40, "is frozen while the robot moves"),
    ],
)
def test_a_dead_sensor_is_named_without_all(shape, frames, fault):
    sensor = np.random.default_rng(0).integers(256, size=(3, 100, *shape), dtype="u1" if len(shape) == 3 else "u2")
    sensor[1] = frames
    assert f"'top' {fault} in episode demo_1" in only_problem(moving() | {"top": sensor})


def test_a_key_that_ends_early_is_named_and_left_out():
    scan = Scan(Arrays(**moving(), top=np.random.default_rng(0).random((3, 90, 6, 6, 3))))
    assert "'top' cannot be read in 3 episodes" in find_problems(scan)[0]
    assert (plan_training(scan).obs_keys, plan_training(scan).bad_episodes) == (["state"], set())


@pytest.mark.parametrize("size", [(50, 100), (2, 2500)])
def test_a_large_dataset_is_sampled_and_says_so(size, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_NUMBERS", 6000)
    monkeypatch.setattr(sampling, "NUMBERS_PER_SPAN", 600)
    source = Arrays(**moving(*size))
    source.arrays["state"][0, 150 % size[1]] = source.arrays["state"][1, 50] = np.nan
    some, whole = Scan(source), Scan(source, all_episodes=True)
    assert (some.frames, whole.frames_read) == (5000, 5000) and 500 < some.frames_read <= 1000
    assert some.spans[-1] == (size[0] - 1, size[1] - 100, size[1])
    monkeypatch.setattr("diffpolicy.inspection.report.open_data", lambda location: source)
    sampled, complete = make_report("data"), make_report("data", all_episodes=True)
    assert "--all" in overview(sampled)["Checked"] and "Checked" not in overview(complete)
    assert len(sampled.episodes) == size[0] and any(
        row.idle is None for row in sampled.episodes[2:] or sampled.episodes
    )
    assert [spot[:2] for spot in whole.vectors["state"].not_finite.values()] == [(0, 150 % size[1]), (1, 50)]


def test_the_plan_leaves_out_the_frames_that_training_refuses_and_keeps_depth_with_holes():
    random = np.random.default_rng(0)
    cloud, depth = random.random((3, 20, 400, 3)), random.random((3, 20, 40, 40))
    cloud[1, 0, 5], depth[:, :, 0] = np.nan, np.inf
    normals = random.uniform(-1, 1, (3, 20, 6, 6, 3))
    scan = Scan(Arrays(**moving(3, 20), cloud=cloud, depth=depth, normals=normals))
    plan = plan_training(scan)
    assert (plan.obs_keys, plan.bad_episodes) == (["state", "cloud", "depth"], {1})
    assert {problem.split()[0] for problem in find_problems(scan)} == {"'cloud'", "'normals'"}
