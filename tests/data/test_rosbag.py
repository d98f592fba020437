"""Every value in these bags tells when it was sent, so that what a step was given shows in its numbers."""

import shutil
import sqlite3
import struct
import tracemalloc
from pathlib import Path
from tempfile import mkdtemp

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import diffpolicy
from diffpolicy import UserError
from diffpolicy.cli.main import main
from diffpolicy.data.formats import open_source
from tests.data import bags
from tests.data.bags import FORMATS, write_bag
from tests.data.reading import dataset, problem_with, whole
from tests.data.test_damage import overwritten
from tests.data.writers import encoded, numbered_frames, numbers_shown
from tests.faults.arm import train

NAMES, OFFSETS = ["pan", "lift", "elbow"], np.array([100, 200, 300])
STATE, COMMAND, CAMERA = "joint_states", "arm/command", "front/image_raw"


def clock(rate, start=0.0, stop=2.0):
    return np.arange(start, stop - 1e-9, 1 / rate)


def timed(topic, times, random=None, delay=0.0):
    return bags.joints(f"/{topic}", times, NAMES, np.asarray(times)[:, None] + OFFSETS, random, delay)


def filmed(times, delay=0.0):
    """Each frame shows its hundredths of a second."""
    return bags.camera(f"/{CAMERA}", times, numbered_frames(np.round(100 * times).astype(int)), delay)


def demo(start=0.0, stop=2.0):
    return timed(STATE, clock(50, start, stop)) + timed(COMMAND, clock(20, start + 0.005, stop))


def sent_at(source, key, episode=0):
    offsets = [OFFSETS[NAMES.index(name)] for name in source.columns[key]]
    times = whole(source, key, episode) - offsets
    np.testing.assert_allclose(times, times[:, :1].repeat(3, 1), atol=1e-9)  # no joint is another's
    return times[:, 0]


def opened(recording, format="mcap", **settings):
    return dataset(write_bag(Path(mkdtemp(dir=".")) / "bag", recording, format), val_fraction=0, **settings).source


@pytest.mark.parametrize(
    ("format", "compression"),
    [
        *((format, None) for format in FORMATS),
        ("mcap", "STORAGE"),
        ("sqlite", "MESSAGE"),
        ("ros1", "LZ4"),
        ("ros1", "BZ2"),
    ],
)
def test_each_command_is_a_step_with_the_newest_observations_before_it(format, compression):
    folder = Path("my [bags] #1, größe?")
    for number in range(2):
        recording = demo() + filmed(clock(10))
        write_bag(Path(f"made/demo_{number}"), recording, format, compression)
    found = dataset(Path("made").rename(folder))
    source = found.source
    assert (source.format, source.fps, source.episode_lengths, list(source.problems)) == ("rosbag", 20, [40, 40], [])
    assert (found.obs_keys, found.action_keys, source.columns[STATE]) == ([CAMERA, STATE], [COMMAND], NAMES)
    commands = clock(20, 0.005)
    np.testing.assert_allclose(sent_at(source, COMMAND, 1), commands)
    np.testing.assert_allclose(sent_at(source, STATE, 1), commands // 0.02 * 0.02, atol=1e-9)
    assert numbers_shown(whole(source, CAMERA, 1)) == [10 * (step // 2) for step in range(40)]
    assert numbers_shown(source.read(CAMERA, 0, 7, 9)) == [30, 40]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    rates=st.tuples(st.sampled_from([30, 47, 120]), st.sampled_from([15, 30, 100])),
    fps=st.sampled_from([None, 10]),
    delays=st.tuples(st.floats(0, 0.02), st.floats(0, 0.02)),
    seed=st.integers(0, 99),
)
def test_no_observation_is_newer_than_its_action_whatever_the_rates_jitter_and_order(rates, fps, delays, seed):
    random = np.random.default_rng(seed)
    times = [clock(rate, random.uniform(0, 0.1), 1.2) for rate in rates]
    states, commands = (
        each + random.uniform(-0.15, 0.15, len(each)) / rate for each, rate in zip(times, rates, strict=True)
    )
    source = opened(timed(STATE, states, random, delays[0]) + timed(COMMAND, commands, random, delays[1]), fps=fps)
    seen, sent = sent_at(source, STATE), sent_at(source, COMMAND)
    assert source.columns[STATE] == source.columns[COMMAND] == sorted(NAMES)
    assert (seen <= sent + 1e-8).all() and (seen + delays[0] <= sent + delays[1] + 1e-8).all()
    assert (sent - seen < 1.3 / rates[0] + 1.3 / rates[1] + 0.02).all()
    assert len(sent) >= 0.9 * source.fps and (sent[-1] - sent[0]) * source.fps == pytest.approx(len(sent) - 1, abs=1.6)
    assert not source.problems


def test_one_setting_chooses_the_joints_and_their_order():
    recording = timed(STATE, clock(50), np.random.default_rng(0)) + timed(COMMAND, clock(20))
    source = opened(recording, joints=["lift", "pan"])
    assert [(whole(source, key, 0)[0].tolist(), source.columns[key]) for key in (STATE, COMMAND)] == [
        ([200, 100], ["lift", "pan"])
    ] * 2
    with pytest.raises(UserError, match="Did you mean 'lift'"):
        opened(recording, joints=["lfit"])


def test_a_camera_on_another_clock_is_placed_by_arrival_and_reported():
    times = clock(20)
    frames = bags.camera(f"/{CAMERA}", times - 7, numbered_frames(range(40)), delay=7)
    source = opened(demo() + frames)
    assert numbers_shown(whole(source, CAMERA, 0)) == list(range(40))
    assert problem_with(source, CAMERA, "7 s off")


def test_messages_that_arrive_in_bursts_are_neither_lost_nor_repeated():
    times = clock(200)
    held_back = [
        (np.ceil(time / 0.04) * 0.04 + 1e-4 * time, *rest)
        for time, (_, *rest) in zip(times, timed(STATE, times), strict=True)
    ]
    source = opened(held_back, action_from=[STATE])
    np.testing.assert_allclose(np.diff(sent_at(source, STATE)), 0.02, atol=0.0051)
    assert not source.problems


def test_dropped_frames_are_counted_and_a_gap_ends_the_episode():
    times = np.delete(clock(20, 0, 4), [10, 20, 21, *range(40, 60)])
    source = opened(demo(0, 4) + filmed(times))
    assert source.episode_lengths == [41, 20]
    assert numbers_shown(source.read(CAMERA, 0, 9, 12)) == [45, 45, 55]
    assert problem_with(source, CAMERA, "dropped about 3") and problem_with(source, CAMERA, "falls silent")
    assert opened(demo(0, 4) + filmed(times), obs_keys=[STATE]).episode_lengths == [80]


def test_a_long_silence_of_the_commands_ends_the_episode_and_a_short_one_holds_the_last():
    commands = np.concatenate([clock(20, 0, 1), clock(20, 2, 3), clock(20, 6, 7)])
    source = opened(timed(STATE, clock(50, 0, 7)) + timed(COMMAND, commands))
    assert source.episode_lengths == [60, 20]
    np.testing.assert_allclose(sent_at(source, COMMAND)[19:40], 0.95)


@pytest.mark.parametrize(
    ("type", "sent", "starts"),
    [
        ("Bool", {0.5: True, 1.5: False, 2.5: True, 3.5: False}, [0.5, 2.5]),
        ("Bool", {time: 0.49 < time % 2 < 1.49 for time in clock(10, 0, 4)}, [0.5, 2.5]),
        ("String", {0.5: "start", 1.5: "stop", 2.5: "start", 3.5: "stop"}, [0.5, 2.5]),
        ("Int32", {2.0: 0, 3.0: 1}, [2, 3]),
        ("Empty", {2.0: None, 3.0: None}, [2, 3]),
    ],
)
def test_a_marker_topic_splits_a_bag(type, sent, starts):
    source = opened(demo(0, 4) + bags.values("/episode", type, sent), "ros1" if type == "Empty" else "mcap")
    assert source.episode_lengths == [20, 20] and list(source.keys) == [COMMAND, STATE]
    assert [sent_at(source, COMMAND, episode)[0] for episode in (0, 1)] == pytest.approx(np.add(starts, 0.005))


@pytest.mark.parametrize(
    "outcomes",
    [
        bags.values("/episode", "String", {0: "start", 1: "stop", 1.2: "failure", 2: "start blender", 3: "success"}),
        bags.values("/episode", "Bool", {0: True, 1: False, 2: True, 3: False})
        + bags.values("/success", "Bool", {1.2: False, 3.2: True}),
    ],
)
def test_outcomes_and_instructions_go_with_their_episodes(outcomes):
    path = write_bag(Path("bag"), demo(0, 4) + outcomes + bags.values("/task", "String", {0.1: "lift", 1.9: "pour"}))
    found = dataset(path, val_fraction=0)
    assert found.training == [1]
    assert [whole(found.source, "task", episode)[0] for episode in (0, 1)] == ["lift", "pour"]


def test_joints_from_two_publishers_and_a_gripper_that_is_sent_only_when_it_changes():
    finger = bags.joints(f"/{STATE}", clock(10), ["finger"], clock(10)[:, None])
    found = dataset(
        write_bag(Path("bag"), demo() + finger + bags.values("/gripper/command", "Float64", {0: 1, 1.006: 0}))
    )
    assert (found.source.columns[STATE], found.action_keys) == ([*NAMES, "finger"], [COMMAND, "gripper/command"])
    np.testing.assert_allclose(whole(found.source, STATE, 0)[:, 3], np.arange(40) // 2 / 10)
    assert whole(found.source, "gripper/command", 0)[:, 0].tolist() == [1] * 20 + [0] * 20
    with pytest.raises(UserError, match=r"'gripper/command' is first sent up to 1\.5 s"):
        opened(demo() + bags.values("/gripper/command", "Float64", {1.505: 0}))


def test_a_plan_is_followed_until_the_next_replaces_it():
    def plan(seconds, points):
        points = [{"positions": [value], "time_from_start": {"sec": at}} for at, value in points.items()]
        return (
            seconds,
            "/arm_controller/joint_trajectory",
            "trajectory_msgs/msg/JointTrajectory",
            {"joint_names": ["pan"], "points": points},
        )

    source = opened(
        [*timed(STATE, clock(10, 0, 3)), plan(0, {0: 0, 2: 2}), plan(1, {0: 1, 1: 0}), plan(2.5, {1: 7})], fps=10
    )
    expected = [*np.arange(10) / 10, *np.arange(10, 0, -1) / 10, 0, 0, 0, 0, 0, 7]
    np.testing.assert_allclose(whole(source, "arm_controller/joint_trajectory", 0)[:, 0], expected, atol=0.011)


@pytest.mark.parametrize("format", ["mcap", "ros1"])
def test_twists_poses_wrenches_and_arrays(format):
    contents = {
        ("/cmd_vel", "geometry_msgs/msg/Twist"): {"linear": {"x": 1}, "angular": {"z": 2}},
        ("/arm/commands", "std_msgs/msg/Float64MultiArray"): {"data": [3, 4]},
        ("/tcp", "geometry_msgs/msg/PoseStamped"): {"pose": {"position": {"y": 5}, "orientation": {"w": 1}}},
        ("/ft", "geometry_msgs/msg/WrenchStamped"): {"wrench": {"force": {"z": 6}, "torque": {"x": 7}}},
        ("/odom", "nav_msgs/msg/Odometry"): {"twist": {"twist": {"linear": {"y": 8}}}},
        ("/leader/joint_states", bags.JOINT_STATE): {"name": ["a", "b"], "position": [9, 9]},
    }
    found = dataset(
        write_bag(Path("bag"), [(t, *topic, fields) for t in clock(10) for topic, fields in contents.items()], format)
    )
    assert (found.action_keys, found.obs_keys) == (["arm/commands", "cmd_vel"], ["ft", "odom", "tcp"])
    rows = [whole(found.source, key, 0)[5].tolist() for key in found.action_keys + found.obs_keys]
    assert rows == [[3, 4], [1, 0, 0, 0, 0, 2], [0, 0, 6, 7, 0, 0], [0, 8, 0, 0, 0, 0], [0, 5, 0, 0, 0, 0, 1]]


def test_a_leader_arm_and_a_controllers_state_change_nothing_whether_or_not_the_keys_are_named():
    unread = [(0, "/joint_trajectory_controller/controller_state", "sensor_msgs/msg/Joy", {})]
    recording = demo() + timed(f"leader/{STATE}", clock(20, 1)) + unread
    assert opened(recording).episode_lengths == opened(recording, obs_keys=[STATE]).episode_lengths == [40]


def test_a_leader_arm_is_the_action_beside_a_bases_twist():
    twists = [(time, "/cmd_vel", "geometry_msgs/msg/Twist", {}) for time in clock(20)]
    source = opened(timed(STATE, clock(50)) + timed(f"leader/{STATE}", clock(20, 0.005)) + twists)
    assert source.default_actions == ["cmd_vel", f"leader/{STATE}"]


def test_velocities_and_efforts_are_read_when_asked_for():
    fields = {"name": ["b", "a"], "position": [1, 2], "velocity": [3, 4], "effort": [5, 6]}
    recording = timed(COMMAND, clock(20)) + [(time, f"/{STATE}", bags.JOINT_STATE, fields) for time in clock(20)]
    assert list(opened(recording).keys) == [COMMAND, STATE]
    assert whole(opened(recording, obs_keys=[STATE, f"{STATE}/effort"]), f"{STATE}/effort", 0)[0].tolist() == [5, 6]


def test_raw_compressed_and_depth_images():
    colour = np.broadcast_to(np.uint8([200, 90, 20]), (40, 48, 3))
    depth = np.arange(1000, 1000 + 40 * 48, dtype=np.uint16).reshape(40, 48)
    yuyv = av.VideoFrame.from_ndarray(colour.copy(), "rgb24").to_ndarray(format="yuyv422")

    def compressed(format, data):
        return {"format": format, "data": np.frombuffer(data, np.uint8)}

    images = {
        "bgr": (bags.raw_image(colour[..., ::-1], "bgr8", padding=4), colour),
        "rgba": (bags.raw_image(np.dstack([colour, colour[..., :1]]), "rgba8"), colour),
        "uyvy": (bags.raw_image(yuyv[..., ::-1], "yuv422"), colour),
        "jpeg": (compressed("rgb8; jpeg compressed bgr8", encoded(colour, "JPEG")), colour),
        "swapped": (compressed("rgb8; png compressed rgb8", encoded(colour[..., ::-1])), colour),
        "millimetres": (bags.raw_image(depth.astype(">u2"), "16UC1"), depth),
        "metres": (bags.raw_image(np.float32(depth), "32FC1"), depth),
        "png": (compressed("16UC1; compressedDepth png", bytes(12) + encoded(depth)), depth),
        "inverse": (
            compressed("32FC1; compressedDepth", struct.pack("<iff", 0, 1e6, -9) + encoded(depth)),
            1e6 / (depth + 9),
        ),
    }
    types = {
        key: "sensor_msgs/msg/" + "Compressed" * ("format" in fields) + "Image" for key, (fields, _) in images.items()
    }
    source = opened(demo(0, 0.3) + [(t, f"/{key}", types[key], images[key][0]) for t in (0, 0.2) for key in images])
    for key, (_, expected) in images.items():
        np.testing.assert_allclose(whole(source, key, 0)[0].squeeze().astype(float), expected, atol=5, err_msg=key)
    assert [source.keys[key].metres for key in ("millimetres", "metres", "bgr")] == [0.001, 1, None]
    with pytest.raises(UserError, match="'bayer_rggb8' images"):
        opened(demo() + [(t, "/raw", types["bgr"], bags.raw_image(colour[..., 0], "bayer_rggb8")) for t in clock(10)])


@pytest.mark.parametrize("format", FORMATS)
def test_a_bag_that_a_crash_cut_off_gives_what_it_has(format):
    path = write_bag(Path("bag"), demo(0, 3) + filmed(clock(20, 0, 3)), format)
    (file,) = [path] if format == "ros1" else [file for file in path.iterdir() if file.suffix != ".yaml"]
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    Path("bag/metadata.yaml").unlink(missing_ok=True)
    source = open_source(file.rename("bag.bag.active") if format == "ros1" else path)
    (length,) = source.episode_lengths
    assert 25 < length < 50 and problem_with(source, "cut off")
    np.testing.assert_allclose(sent_at(source, COMMAND), clock(20, 0.005, 3)[:length])
    assert numbers_shown(whole(source, CAMERA, 0))[:-1] == list(range(0, 5 * length - 5, 5))


def test_messages_that_a_crash_left_in_sqlites_log_are_read_and_nothing_is_written():
    database = sqlite3.connect(write_bag(Path("live"), demo(), "sqlite") / "live.db3", isolation_level=None)
    rows = database.execute("SELECT * FROM messages").fetchall()
    database.executescript("DELETE FROM messages; PRAGMA journal_mode=WAL;")
    database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
    shutil.copytree("live", "crashed", ignore=shutil.ignore_patterns("*-shm", "*.yaml"))
    database.close()
    before = {file: file.read_bytes() for file in Path("crashed").iterdir()}
    assert open_source("crashed").episode_lengths == [40]
    assert {file: file.read_bytes() for file in Path("crashed").iterdir()} == before


def test_the_files_of_a_split_bag_are_one_episode_and_loose_files_are_not():
    for folder in ("run", "loose"):
        Path(folder).mkdir()
    for number in range(2):
        file = (
            write_bag(Path(f"part{number}"), demo(number, number + 1) + filmed(clock(20, number, number + 1)))
            / f"part{number}.mcap"
        )
        shutil.copy(file, f"run/run_{number}.mcap")
        shutil.copy(file, f"loose/episode_{number}.mcap")
    assert numbers_shown(whole(open_source("run"), CAMERA, 0)) == list(range(0, 200, 5))
    assert open_source("loose").episode_lengths == [20, 20]


@pytest.mark.parametrize("format", FORMATS)
def test_damage_gives_a_clear_error_or_a_read(format):
    path, random = write_bag(Path("bag"), demo(0, 0.5) + filmed(clock(10, 0, 0.3)), format), np.random.default_rng(0)
    (file,) = [path] if format == "ros1" else [file for file in path.iterdir() if file.suffix != ".yaml"]
    content, noticed = file.read_bytes(), 0
    for round in range(30):
        file.write_bytes(overwritten(content, random) if round % 3 else content[: random.integers(len(content))])
        try:
            source = open_source(path)
            noticed += bool(source.problems)
            for key in source.keys.keys() - source.gaps.keys():
                whole(source, key, 0)
        except UserError as error:
            noticed += 1
            assert "bag" in str(error) and "upgrade diffpolicy" not in str(error)
    assert noticed >= 5


def test_what_is_past_a_limit_or_cannot_be_read_is_refused_with_the_cause():
    file = write_bag(Path("bomb"), demo(), compression="STORAGE") / "bomb.mcap"
    content = file.read_bytes()
    size = content.index(b"zstd") - 16
    file.write_bytes(content[:size] + struct.pack("<Q", 1 << 30) + content[size + 8 :])
    scans = [(t, "/scan", "sensor_msgs/msg/LaserScan", {}) for t in clock(10)]
    cases = {
        file: "bytes once expanded, past the limit",
        write_bag(Path("slow"), timed(COMMAND, [0, 1e7])): "frames, past the limit",
        write_bag(Path("whole"), demo(), compression="FILE"): "zstd -d",
        write_bag(Path("lidar"), scans): r"/scan \(sensor_msgs/LaserScan\)",
        write_bag(
            Path("joy"), [*demo(), (0, "/hand/cmd", "sensor_msgs/msg/Joy", {})]
        ): "/hand/cmd .* may be part of the action",
    }
    for path, cause in cases.items():
        with pytest.raises(UserError, match=cause):
            dataset(path, fps=30)


def test_frames_are_not_held_in_memory():
    path = write_bag(
        Path("bag"), demo(0, 5) + bags.camera("/top", clock(20, 0, 5), np.full((100, 300, 300, 3), 90, "u1"))
    )
    open_source(write_bag(Path("small"), demo()))  # imports what it needs
    tracemalloc.start()
    open_source(path).read("top", 0, 50, 52)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9e6  # of 27 MB


def test_inspect_lists_the_topics_and_the_run_resumes_and_takes_joints_by_name(capsys):
    for number in range(3):
        # This camera is black, so detection drops it, and then its late start must not shorten the episodes.
        dark = bags.camera("/dark", clock(10, 0.5), np.zeros((15, 16, 96, 3), "u1"))
        write_bag(
            Path(f"d/demo_{number}"),
            demo(number / 1000) + filmed(clock(10)) + dark + [(0, "/scan", "sensor_msgs/msg/LaserScan", {})],
        )
    assert main(["inspect", "d"]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {
        "/arm/command sensor_msgs/JointState 120 20 action",
        "/scan sensor_msgs/LaserScan 3 - no: its type is not read",
    } < set(rows)
    assert any(row.endswith("data.action_keys='[arm/command]'") for row in rows)
    train("d", "train.stop_at=1")
    assert main(["train", "resume=run"]) == 0
    agent = diffpolicy.load("run").agent()
    action = agent.act({STATE: {"elbow": 300.0, "pan": 100.0, "lift": 200.0}, CAMERA: numbered_frames([0])[0]})
    assert agent.named(action) == pytest.approx(dict(zip(NAMES, OFFSETS, strict=True)), abs=2.2)


def test_a_bag_without_commands_takes_the_next_state():
    path = write_bag(Path("bag"), timed(STATE, clock(500, 0, 1)))
    with pytest.raises(UserError, match=r"data\.action_from"):
        dataset(path)
    source = dataset(path, action_from=[STATE]).source
    assert (source.fps, source.columns["action"]) == (50, NAMES)
    np.testing.assert_allclose(sent_at(source, "action") - sent_at(source, STATE), 0.02, atol=0.0021)


STARTS, STOPS = dict.fromkeys([0.5, 2.5], True), dict.fromkeys([1.5, 3.5], True)


@pytest.mark.parametrize(
    ("markers", "lengths"),
    [
        (bags.values("/episode/start", "Empty", STARTS) + bags.values("/episode/end", "Empty", STOPS), [20, 20]),
        (bags.values("/episode_start", "Bool", STARTS) + bags.values("/episode_done", "Bool", STOPS), [20, 20]),
        (bags.values("/episode_done", "Bool", {0: False, 1.5: True, 1.6: False, 3.5: True}), [30, 40]),
        (bags.values("/episode", "String", {0.5: "start: reset it", 1.5: "saved", 2.5: "go", 3.5: "paused"}), [20, 20]),
        (bags.values("/episode/step", "Int32", {time: n for n, time in enumerate(clock(20, 0, 4))}), [80]),
        (bags.values("/aruco/marker_visible", "Bool", {0: True, 2: False}), [80]),
    ],
)
def test_a_markers_name_says_whether_it_starts_or_ends_an_episode_or_neither(markers, lengths):
    source = opened(demo(0, 4) + markers)
    assert (source.episode_lengths, list(source.problems)) == (lengths, [])


def test_a_gripper_with_its_own_messages_on_the_arms_topic_is_not_a_step_late():
    times = clock(20, 0.007)
    source = opened(demo() + bags.joints(f"/{COMMAND}", times, ["finger"], times[:, None]))
    commands = whole(source, COMMAND, 0)
    assert len(commands) == 39  # at the first, the gripper has no command yet
    np.testing.assert_allclose(commands[:, 3], commands[:, 0] - OFFSETS[0] + 0.002)


def test_a_gripper_that_goes_on_publishing_does_not_hide_the_arms_silence():
    finger = bags.joints(f"/{STATE}", clock(20, 0, 3), ["finger"], clock(20, 0, 3)[:, None])
    arm = timed(STATE, np.append(clock(50, 0, 1), clock(50, 2, 3)))
    source = opened(arm + finger + timed(COMMAND, clock(20, 0.005, 3)))
    assert source.episode_lengths == [21, 20] and problem_with(source, "falls silent")


def test_a_clock_that_is_set_in_mid_bag_does_not_hold_the_observations_back():
    recording = [
        (
            time,
            topic,
            type,
            fields | {"header": bags.header(time + 9)} if topic == f"/{STATE}" and time > 1.5 else fields,
        )
        for time, topic, type, fields in demo()
    ]
    source = opened(recording)
    assert (sent_at(source, COMMAND) - sent_at(source, STATE)).max() < 0.021


def test_an_observation_that_would_cost_much_of_every_bag_stops_the_run():
    recording = demo() + bags.values("/grasped", "Bool", {1.4: True})
    with pytest.raises(UserError, match=r"'grasped' is missing for up to 1\.4 s"):
        opened(recording)
    assert opened(recording, obs_keys=[STATE]).episode_lengths == [40]


def test_a_grippers_command_alone_is_not_taken_for_an_arms_action():
    arm = bags.joints(f"/{STATE}", clock(20), list("abcd"), clock(20)[:, None].repeat(4, 1))
    recording = arm + bags.values("/gripper/command", "Float64", {0: 1, 1: 0})
    with pytest.raises(UserError, match=r"data\.action_from=\[joint_states,gripper/command\]"):
        opened(recording)
    assert whole(opened(recording, action_from=[STATE, "gripper/command"]), "action", 0).shape == (39, 5)
