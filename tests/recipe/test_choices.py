import numpy as np
import pytest
import torch
import zarr
from scipy.spatial.transform import Rotation

import diffpolicy
from diffpolicy.envs.demos import expert_for_task
from tests.helpers import reference_file
from tests.recipe.recordings import (
    ARM_ORDER,
    arm_episodes,
    auto_trainer,
    disguised,
    following,
    smooth_path,
    transforms_of,
    velocity_episodes,
)


def episodes_in(path):
    root = zarr.open_group(path, mode="r")
    parts = {key: np.split(root[f"data/{key}"][:], root["meta/episode_ends"][:-1]) for key in ("state", "action")}
    return [dict(zip(parts, values, strict=True)) for values in zip(*parts.values(), strict=True)]


@pytest.fixture(scope="module")
def pushing(tmp_path_factory):
    return episodes_in(expert_for_task("pusht").record(30, (), tmp_path_factory.mktemp("pushing") / "demos.zarr"))


def without_noise(episodes):
    return [each | {"state": each["state"][:, ARM_ORDER]} for each in episodes]


def newest_frames(windows):
    """Of the windows of the first episode."""
    return windows.frame_numbers(torch.arange(windows.counts[0]))[0][:, windows.history_steps - 1]


def test_an_arms_actions_are_paired_from_the_data_and_every_choice_is_printed(capsys):
    trainer = auto_trainer(arm_episodes(), data__fps=30)
    policy, printed = trainer.policy, capsys.readouterr().out
    assert [each.state for each in policy.spec.robot.columns] == [*(("state", column) for column in ARM_ORDER), None]
    assert "position targets (4): action[0] -> state[3]" in printed
    assert "discrete (1): action[4]" in printed
    assert list(transforms_of(trainer)) == ["state_noise", "relative_targets"]
    assert f"policy.waypoint_stride={policy.spec.policy.waypoint_stride}: " in printed
    assert f"policy.n_action_steps={policy.n_action_steps}: {policy.n_action_steps / 30:.2f} s at 30 Hz" in printed
    assert f"Held out  episode {trainer.config.data.val_episodes[0]}\n" in printed


def test_the_same_motion_gets_the_same_network_and_chunks_as_long_at_any_rate_even_an_unknown_one():
    durations = []
    for fps in (30, 60, 200):
        episodes = arm_episodes(frames=3 * fps)
        policy, without_rate = auto_trainer(episodes, data__fps=fps).policy, auto_trainer(episodes).policy
        assert (policy.horizon, policy.n_obs_steps, policy.fps) == (16, 1, fps)
        assert policy.spec.policy == without_rate.spec.policy
        durations.append(policy.n_action_steps / fps)
    assert durations == pytest.approx([durations[-1]] * 3, rel=0.2)  # a stride is a whole number


def test_any_choice_can_be_overridden_and_the_others_follow():
    settings = {"policy__waypoint_stride": 2, "policy__n_action_steps": 40, "continuity__steps": 0}
    policy = auto_trainer(arm_episodes(), data__fps=30, denoiser="mlp", process="flow", **settings).policy
    assert (policy.horizon, policy.spec.denoiser["horizon"], policy.spec.continuity.steps) == (30, 30, 0)
    assert auto_trainer(arm_episodes(), policy__horizon=20).policy.spec.policy.waypoint_stride == 1
    assert "state_noise" not in transforms_of(auto_trainer(velocity_episodes(), transforms__state_noise=None))


def test_the_denoiser_suits_the_actions_unless_a_setting_names_its_own():
    choices = [(arm_episodes(), {}), (velocity_episodes(), {}), (velocity_episodes(), {"denoiser__down_dims": [8]})]
    configs = [auto_trainer(episodes, **settings).config for episodes, settings in choices]
    assert [(each.denoiser["name"], each.process["prediction_type"]) for each in configs] == [
        ("unet", "v_prediction"),
        ("mlp", "sample"),
        ("unet", "v_prediction"),
    ]


def test_waits_are_shortened_and_all_of_the_motion_is_kept():
    episodes = arm_episodes(wait=60)
    paused = np.r_[:105, [105] * 60, 105:210]
    trainer = auto_trainer([{k: v[paused] for k, v in each.items()} for each in without_noise(episodes)], data__fps=30)
    newest = newest_frames(trainer.windows).tolist()
    assert 50 <= newest[0] <= 75
    assert 200 <= newest[-1] <= 230
    assert {*range(75, 103), *range(165, 200)} <= set(newest)
    assert 5 < len(set(newest) & set(range(105, 165))) < 30


def test_a_robot_that_sets_off_at_once_is_trained_on_where_it_starts():
    ramp = np.linspace(0, 1, 200, dtype=np.float32)[:, None]
    paths = [ramp * [speed, -speed] + 0.02 * np.sin(40 * ramp) for speed in (0.8, 0.9, 1, 1.1, 1.2)]
    episodes = [{"state": path[:-1], "action": path[1:]} for path in np.float32(paths)]
    assert newest_frames(auto_trainer(episodes).windows)[0] == 0


def test_an_arm_that_ends_at_home_is_not_taught_to_stay_there():
    there_and_back = np.r_[:120, 119:-1:-1]
    episodes = [{key: values[there_and_back] for key, values in each.items()} for each in arm_episodes(wait=30)]
    newest = newest_frames(auto_trainer(episodes, data__fps=30).windows)
    assert 25 <= newest[0] <= 40
    assert 200 <= newest[-1] < 210  # it is home from frame 210 on


def test_position_targets_become_offsets_from_their_joints_in_any_order_and_unit():
    episodes, orders = disguised(arm_episodes(), seed=0)
    trainer = auto_trainer(episodes, transforms__state_noise=None)
    batch, preprocessor = trainer.load_batch(0), trainer.policy.preprocessor
    offsets, is_joint = preprocessor.transform_batch(batch, torch.Generator()).actions, orders["action"] < 4
    assert (offsets[:, 0].std(0) < 0.15 * batch.actions[:, 0].std(0))[is_joint].all()
    assert torch.equal(offsets[..., ~is_joint], batch.actions[..., ~is_joint])
    stages = preprocessor.transform(batch.vectors)
    decoded = preprocessor.decode_actions(preprocessor.encode_actions(batch.actions, stages), stages)
    assert ((decoded - batch.actions).abs() < 1e-4 * batch.actions.std((0, 1))).all()


def test_a_slow_push_with_noisy_velocities_is_no_wait_for_a_cue():
    random, episodes = np.random.default_rng(0), []
    for _ in range(12):
        speed = np.r_[np.ones(30), np.full(12, 0.3), -np.ones(30)][:, None] + 0.06 * random.normal(size=(72, 1))
        switch = np.interp(np.arange(72), [33, 42], [0, 1])[:, None]
        episodes.append({"state": np.cumsum(speed, 0) - speed, "switch": switch, "action": speed})
    windows = auto_trainer(episodes, data__fps=10).windows
    learnt = windows.batch(torch.arange(20, 40))
    assert learnt.action_mask.all()
    assert learnt.actions[-1, -1] < -0.5


def test_a_fingertip_is_displaced_with_its_hand():
    trainer = auto_trainer([each | {"tip": 5 - 1000 * each["state"][:, 1:]} for each in velocity_episodes()])
    noise = trainer.policy.preprocessor.transforms[0]
    for key, column, *_ in noise.links:  # they start alike in every episode, so they have noise of their own too
        noise.deviations[key][column] = 0
    displaced = noise.augment(trainer.load_batch(0), torch.Generator()).vectors
    torch.testing.assert_close(displaced["tip"], 5 - 1000 * displaced["state"][..., 1:], atol=0.01, rtol=1e-4)


def test_increments_are_corrected_to_lead_back_from_a_displaced_state():
    trainer = auto_trainer(velocity_episodes())
    assert trainer.policy.spec.continuity.steps == 0
    stride = trainer.policy.spec.policy.waypoint_stride
    batch = trainer.load_batch(0)
    displaced = trainer.policy.preprocessor.transforms[0].augment(batch, torch.Generator().manual_seed(0))
    shift = (displaced.vectors["state"] - batch.vectors["state"])[:, -1]
    assert shift.abs().mean() > 0.005
    torch.testing.assert_close((displaced.actions - batch.actions).sum(1) * stride / 20, -shift, atol=1e-3, rtol=0.02)
    assert torch.equal(displaced.actions[:, 0], batch.actions[:, 0])  # that one is in the past


def test_angles_that_wrap_and_quaternions_that_flip_are_made_continuous():
    random, episodes = np.random.default_rng(0), []
    for _ in range(8):
        path = smooth_path(random, 80, 5)
        turn = Rotation.from_euler("xyz", path[:, 2:] * [0.2, 0.2, 1] + [0, 0, 2.4]).as_quat(canonical=True)
        values = np.column_stack([path[:, 0], (200 * path[:, 1] + 180) % 360 - 180, turn])
        episodes.append({"state": values[:-1], "action": values[1:]})
    trainer = auto_trainer(episodes)
    assert [each[:2] for each in transforms_of(trainer)["angles"]["actions"]] == [[1, 360]]
    assert transforms_of(trainer)["rotation_6d"]["actions"] == [2]
    batch, preprocessor = trainer.load_batch(0), trainer.policy.preprocessor
    stages = preprocessor.transform(batch.vectors)
    assert batch.actions.diff(dim=1)[..., 2:].abs().max() > 1
    assert preprocessor.transform_batch(batch, torch.Generator()).actions.diff(dim=1).abs().max() < 0.5
    decoded = preprocessor.decode_actions(preprocessor.encode_actions(batch.actions, stages), stages)
    torch.testing.assert_close(decoded[..., :2], batch.actions[..., :2], atol=1e-2, rtol=0)
    assert (decoded[..., 2:] * batch.actions[..., 2:]).sum(-1).abs().min() > 0.999


def test_a_simulators_object_state_is_hidden_only_beside_a_camera():
    episodes = [each | {"obs/object": each["state"] ** 2} for each in arm_episodes(3, 30)]
    assert auto_trainer(episodes).config.data.obs_keys == ["obs/object", "state"]
    seeing = auto_trainer([each | {"camera": np.full((30, 48, 48, 3), 90, "u1")} for each in episodes]).config
    assert seeing.data.obs_keys == ["camera", "state"]
    assert seeing.image.shift > 0 < seeing.image.colour_jitter


def test_moving_the_origin_of_a_umi_recording_moves_the_actions_with_it(tmp_path):
    random = np.random.default_rng(0)
    poses = np.concatenate([following(0.3 * smooth_path(random, 40, 7)) for _ in range(4)])
    arrays = {"robot0_eef_pos": poses[:, :3], "robot0_eef_rot_axis_angle": poses[:, 3:6]}
    root = zarr.open_group(tmp_path / "umi.zarr", mode="w", zarr_format=2)
    for key, values in (arrays | {"robot0_gripper_width": poses[:, 6:]}).items():
        root.create_array(f"data/{key}", data=values)
    root.create_array("meta/episode_ends", data=np.arange(40, 161, 40))
    settings = {"train.steps": 120, "train.batch_size": 32, "eval.every": 0, "device": "cpu"}  # to be within the limits
    policy = diffpolicy.train(tmp_path / "umi.zarr", settings, "run")
    turn, shift, seen = (
        Rotation.from_rotvec([0.3, -0.2, 0.5]),
        np.array([0.2, -0.1, 0.1]),
        poses[10 : 10 + policy.n_obs_steps],
    )

    def moved(pose):
        turned = (turn * Rotation.from_rotvec(pose[:, 3:6].copy())).as_rotvec()
        return np.column_stack([turn.apply(pose[:, :3].copy()) + shift, turned, pose[:, 6:]])

    def act(pose):
        parts = (pose[None, :, :3], pose[None, :, 3:6], pose[None, :, 6:])
        return policy.predict(dict(zip([*arrays, "robot0_gripper_width"], parts, strict=True)), seed=0)[0].astype(float)

    np.testing.assert_allclose(act(moved(seen)), moved(act(seen)), atol=2e-3)


def test_a_door_gets_noise_in_training_and_an_object_that_starts_anywhere_gets_none():
    random, episodes = np.random.default_rng(0), velocity_episodes()
    for episode in episodes:
        opening = (np.arange(60) - random.integers(20, 40)).clip(0, 10)
        episode["scene"] = np.column_stack([opening, np.full(60, random.normal()), np.ones(60)])
    door, placed, constant = transforms_of(auto_trainer(episodes))["state_noise"]["deviations"]["scene"]
    assert 0.2 <= door / np.std([episode["scene"][:, 0] for episode in episodes]) <= 0.55
    assert placed == constant == 0


def test_a_pushed_object_gives_its_frame_and_its_goal(pushing):
    chosen = transforms_of(auto_trainer(pushing))
    assert {"planar_frame", "goal", "relative_actions"} <= chosen.keys()
    tool, pose = chosen["affine"]["observations"].values()
    assert [column for _, column, _, _ in tool + pose] in ([0, 1, 2, 3, 4], [1, 0, 3, 2, 4])
    assert pose[2][2] == pytest.approx(1 if tool[0][1] == 0 else -1)
    assert pose[0][2] == pytest.approx(tool[0][2], rel=0.15)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "kind", ["arm", "velocities", "pushing", "pusht/pusht_cchi_v7_replay.zarr", "kitchen/kitchen.zarr"]
)
def test_choices_do_not_depend_on_names_order_origins_or_units(kind, seed, request):
    makers = {"arm": arm_episodes, "velocities": velocity_episodes, "pushing": lambda: request.getfixturevalue(kind)}
    episodes = makers[kind]() if kind in makers else episodes_in(reference_file(f"datasets/{kind}"))
    other, orders = disguised(episodes, seed)

    def choices(trainer, state_order, action_order):
        config, chosen = trainer.config, transforms_of(trainer)
        columns = trainer.policy.spec.robot.columns
        noise = chosen.get("state_noise", {"increments": [], "deviations": {}})
        return {
            "sizes": (config.policy, config.train, config.denoiser, config.continuity, len(trainer.windows)),
            "transforms": list(chosen),
            "columns": {action_order[n]: (c.kind, c.state and state_order[c.state[1]]) for n, c in enumerate(columns)},
            "corrected": {(action_order[a], state_order[s]) for a, _, s, _ in noise["increments"]},
            "noisy": {state_order[n] for each in noise["deviations"].values() for n in np.flatnonzero(each)},
        }

    assert choices(auto_trainer(other), orders["state"], orders["action"]) == choices(
        auto_trainer(episodes), range(99), range(99)
    )


def test_an_auto_run_resumes_exactly_and_loads_what_it_chose():
    episodes, settings = arm_episodes(), {"train.steps": 4, "train.batch_size": 8, "device": "cpu", "eval.every": 0}
    whole = diffpolicy.train(episodes, settings, "whole")
    diffpolicy.train(episodes, settings | {"train.stop_at": 2}, "parts")
    resumed = diffpolicy.train(episodes, {"resume": "parts"})
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert resumed.spec == whole.spec
    assert resumed.spec.policy.waypoint_stride > 1 < resumed.spec.continuity.steps


def test_relative_actions_that_pair_the_wrong_joints_are_noticed(capsys):
    relative = {"name": "relative_actions", "anchor": "state", "columns": 4}
    auto_trainer(arm_episodes(), **{"+transforms__relative": relative})
    assert "action[0] drives state[3]" in capsys.readouterr().out


def test_far_waypoints_count_less_only_if_they_are_increments_that_are_seldom_run():
    trainers = (
        auto_trainer(velocity_episodes()),
        auto_trainer(velocity_episodes(), policy__n_action_steps=40),
        auto_trainer(arm_episodes()),
    )
    assert [each.policy.spec.policy.far_weight for each in trainers] == [0.05, 1, 1]
