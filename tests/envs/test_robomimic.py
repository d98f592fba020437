import json
import os
import shutil
import sys
from importlib.util import find_spec

import av
import numpy as np
import pytest

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.envs import opengl
from diffpolicy.envs.camera import Camera, draw_cheaply
from diffpolicy.envs.robomimic import Robomimic, simulator
from diffpolicy.utils.errors import UserError
from tests.helpers import TINY, build, reference_file

if not find_spec("robosuite"):
    pytest.skip("needs the robomimic extra", allow_module_level=True)

import h5py
import mujoco

USUAL = ["obs/object", "obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos"]
OSC = {"type": "OSC_POSE", "kp": 150, "interpolation": None}
OLD = {"robots": ["Panda"], "controller_configs": OSC}  # as robosuite 1.4 spells it


def settings(robots=("Panda",), **controller):
    """For the installed robosuite."""
    arm = OSC | controller
    if simulator.installed_version() == "1.5":
        meaning = {"input_type": "delta" if arm.get("control_delta", True) else "absolute", "gripper": {"type": "GRIP"}}
        arm = {"type": "BASIC", "body_parts": {"right": arm | meaning}}
    return {"robots": list(robots), "controller_configs": arm, "control_freq": 20}


def needs_opengl():
    try:
        opengl.choose_backend()
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def stock():
    """robosuite's own Lift, with its complete model."""
    np.random.seed(3)
    options = {"has_offscreen_renderer": False, "use_camera_obs": False, "hard_reset": False}
    return simulator.robosuite().make("Lift", **settings(), **options)


@pytest.fixture(scope="module")
def lift(stock, tmp_path_factory):
    """Two scripted lifts in robosuite itself, stored as robomimic would."""
    path = tmp_path_factory.mktemp("robomimic") / "lift.hdf5"
    with h5py.File(path, "w") as file:
        kwargs = settings() | {"has_renderer": True, "renderer": "nvisii", "camera_names": ["../x"]}
        stated = {"env_name": "Lift", "env_version": simulator.robosuite().__version__, "type": 1, "env_kwargs": kwargs}
        file.create_group("data").attrs["env_args"] = json.dumps(stated)
        for number in range(2):
            stock.reset()
            rows = []
            for step in range(42):
                stock.sim.forward()
                seen = stock._get_observations(force_update=True)
                seen["object"] = seen["object-state"]
                towards = 20 * (seen["cube_pos"] + [0, 0, 0.05 * (step < 12)] - seen["robot0_eef_pos"])
                action = np.r_[np.clip(towards, -1, 1) if step < 33 else [0, 0, 1], 0, 0, 0.01, 1 if step > 25 else -1]
                state = stock.sim.get_state().flatten()
                rows.append({"actions": action, "states": state, **{key: seen[key[4:]] for key in USUAL}})
                stock.step(action)
            assert stock._check_success()
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs["model_file"] = stock.model.get_xml()
            for key in rows[0]:
                demo[key] = np.stack([row[key] for row in rows])
    return path


def edited(lift, drop=(), env_args=(), env_kwargs=(), **arrays):
    """A copy, in which each of `arrays` is a function of the stored one."""
    with h5py.File(shutil.copy(lift, "edited.hdf5"), "r+") as file:
        stated = json.loads(file["data"].attrs["env_args"]) | dict(env_args)
        stated["env_kwargs"] |= dict(env_kwargs)
        file["data"].attrs["env_args"] = json.dumps(stated)
        for demo in file["data"].values():
            for key, values in {key: change(demo) for key, change in arrays.items()}.items():
                demo.pop(key, None)
                demo[key] = values
            for key in drop:
                del demo[key]
    return "edited.hdf5"


def first_demo(path):
    with h5py.File(path) as file:
        demo = file["data/demo_0"]
        return {key: demo[key][:] for key in ("actions", "states", *USUAL)} | dict(demo.attrs)


def test_a_demonstration_replays_as_robosuite_recorded_it(lift):
    env, demo = Robomimic("Lift", kwargs=settings()), first_demo(lift)
    env.reset_to(demo["states"][0], demo["model_file"])
    outcomes = []
    for step, action in enumerate(demo["actions"]):
        for key, values in env.observe(USUAL).items():
            # Once it is grasped, the cube's mass matters, which `model_file` does not set.
            np.testing.assert_allclose(values, demo[key][step], atol=1e-4 if step < 12 else 0.02, err_msg=key)
        outcomes.append(env.step(action))
    assert outcomes[30] == (0, False, False)
    assert outcomes[-1] == (1, True, True)


@pytest.mark.parametrize(
    ("task", "robots", "controller", "centre"),
    [
        ("TwoArmLift", ["Panda", "Panda"], {}, 0),
        ("PickPlaceCan", ["Panda"], {"uncouple_pos_ori": False}, 0),
        ("Lift", ["Panda"], {"control_delta": False, "input_ref_frame": "world"}, [0, 0, 1.2, 2.2, 2.2, 0, 0]),
        ("Lift", ["Panda"], {"type": "JOINT_POSITION"}, 0),
    ],
)
def test_steps_agree_with_robosuites(task, robots, controller, centre):
    kwargs = settings(robots, **controller)
    ours, theirs = Robomimic(task, kwargs=kwargs), simulator.new_task(task, kwargs, seed=0)
    actions = centre + np.random.default_rng(0).uniform(-1, 1, (5, ours.action_dim)) * (0.1 if centre else 1.2)
    for action in actions:
        ours.step(action)
        theirs.step(action)
    theirs.sim.forward()
    expected = theirs._get_observations(force_update=True)
    for key in (f"robot{n}_{part}" for n in range(len(robots)) for part in ("joint_pos_sin", "gripper_qpos")):
        np.testing.assert_allclose(ours.observe([key])[key], expected[key], atol=1e-4, err_msg=key)


@pytest.mark.parametrize("task", ["Lift", "NutAssemblySingle"])
def test_an_episode_depends_on_its_seed_alone(task):
    def episode(env, seed):
        env.reset(seed)
        outcomes = [env.step(np.full(7, 0.5)) for _ in range(3)]
        assert [outcome.done for outcome in outcomes] == [False, False, True]
        return env.observe(["object"])["object"].tolist()

    np.random.seed(1)
    env = Robomimic(task, kwargs=settings(), max_steps=3)
    first, other = episode(env, 5), episode(env, 6)
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert episode(env, 5) == first != other


def test_tasks_of_1_4_keep_their_meaning():
    env = Robomimic("Lift", "1.4", OLD)
    cube, hand = env.observe(["object", "robot0_eef_pos"]).values()
    np.testing.assert_allclose(cube[7:], hand - cube[:3], atol=1e-6)

    env = Robomimic("NutAssemblySquare", "1.4", OLD)
    for _ in range(2):
        env.step(np.array([1, 0, 0, 0, 0, 0, 1]))
    seen = env.observe(["object", "SquareNut_pos", "robot0_eef_pos"])
    np.testing.assert_array_equal(seen["object"][:3], seen["SquareNut_pos"])
    distance = np.linalg.norm(seen["SquareNut_pos"] - seen["robot0_eef_pos"])
    assert np.linalg.norm(seen["object"][7:10]) == pytest.approx(distance, abs=1e-5)  # while the nut still falls
    assert env._env.sim.data.ctrl[-2:] == pytest.approx([0.01, -0.01])  # a quarter of the way to closed at each step


def test_peoples_demonstrations_of_square_replay():
    with h5py.File(reference_file("datasets/square/low_dim.hdf5")) as file:
        stated, demo = json.loads(file["data"].attrs["env_args"]), file["data/demo_0"]
        env = Robomimic(stated["env_name"], "1.4", stated["env_kwargs"])
        env.set_state(demo["states"][70])
        for key, values in env.observe(demo["obs"]).items():
            np.testing.assert_allclose(values, demo["obs"][key][70], atol=1e-5, err_msg=key)
        env.reset_to(demo["states"][0])
        assert any(env.step(action).success for action in demo["actions"][:])


def test_frames_are_those_of_the_episodes_complete_model(stock, lift):
    needs_opengl()
    env, demo = Robomimic("Lift", kwargs=settings()), first_demo(lift)
    model, data, visual = stock.sim.model._model, stock.sim.data._data, mujoco.MjvOption()
    visual.geomgroup[0] = 0
    draw_cheaply(model)
    env.reset_to(demo["states"][0], demo["model_file"])
    for name in ("agentview", "robot0_eye_in_hand"):
        camera = Camera(model, data, name, 84, 84, visual)
        for state in demo["states"][::20]:
            env.set_state(state)
            stock.sim.set_state_from_flattened(state)
            stock.sim.forward()
            image, depth = env.observe([f"{name}_image", f"{name}_depth"]).values()
            assert (np.abs(image.astype(int) - camera.image()) > 8).mean() < 0.002
            assert np.median(np.abs(depth[..., 0] - camera.depth())) < 1e-3
    camera.close()


def test_a_policy_trains_from_state_and_rolls_out_without_the_file(lift, tmp_path, capfd):
    before = os.environ.get("MUJOCO_GL")
    path = edited(lift)
    assert main(["train", "task=robomimic", f"data.path={path}", "run_dir=run", *TINY]) == 0
    spec = diffpolicy.load("run").spec
    assert list(spec.obs_shapes) == USUAL
    assert (spec.env["task"], spec.env["max_steps"], spec.env["kwargs"]) == ("Lift", 400, settings())
    assert main(["train", "resume=run", "train.steps=3"]) == 0

    shutil.move(path, "gone")
    short = ["eval.episodes=2", "env.max_steps=4", "eval.videos=0", "eval.latency=1"]
    assert main(["eval", "checkpoint=run", *short, "eval.record=rollouts", "output_dir=scores"]) == 0
    episodes = json.loads((tmp_path / "scores/results.json").read_text())["episodes"]
    assert [episode["steps"] for episode in episodes] == [4, 4]
    assert "[robosuite" not in "".join(capfd.readouterr())
    assert os.environ.get("MUJOCO_GL") == before


def test_a_raw_file_gets_its_observations_from_its_states(lift):
    keys = "data.obs_keys=[object,obs/robot0_eef_quat,robot0_joint_vel]"
    source = build(edited(lift, drop=["obs"]), "task=robomimic", keys)[1].dataset.source
    assert source.keys["robot0_joint_vel"].shape == (7,)
    for key, stored in {"object": "obs/object", "obs/robot0_eef_quat": "obs/robot0_eef_quat"}.items():
        np.testing.assert_allclose(source.read(key, 0, 0, 42), first_demo(lift)[stored], atol=1e-6)


def test_a_raw_file_trains_from_cameras_and_is_filmed(lift, tmp_path):
    needs_opengl()
    path = edited(lift, drop=["obs"], actions=lambda d: d["actions"][::6], states=lambda d: d["states"][::6])
    short = [*TINY, "eval.episodes=1", "eval.every=2", "env.max_steps=3"]
    assert main(["train", "task=robomimic_image", f"data.path={path}", "run_dir=run", *short]) == 0
    spec = diffpolicy.load("run").spec
    assert spec.cameras == dict.fromkeys(["obs/agentview_image", "obs/robot0_eye_in_hand_image"], (84, 84, 3))
    assert list(spec.vectors) == USUAL[1:]
    with av.open(next(tmp_path.glob("run/rollouts/*/*.mp4"))) as video:
        assert sum(frame.to_ndarray(format="rgb24").std() > 20 for frame in video.decode()) == 3


def test_a_files_own_cameras_set_the_keys_and_how_rollouts_draw(lift):
    frames = np.random.default_rng(0).integers(256, size=(42, 24, 32, 3), dtype=np.uint8)
    trainer, _ = build(edited(lift, **{"obs/sideview_image": lambda demo: frames}), "task=robomimic_image")
    spec = trainer.ema.policy.spec
    assert spec.cameras == {"obs/sideview_image": (24, 32, 3)}
    assert (spec.env["image_size"], spec.env["full_quality"]) == ([24, 32], True)


def test_without_the_task_a_file_says_how_to_get_rollouts(lift, capsys):
    assert main(["inspect", str(lift)]) == 0
    assert "task=robomimic" in capsys.readouterr().out
    build(lift)
    assert "Tip       task=robomimic" in capsys.readouterr().out


def poses(demo):
    return np.hstack([demo["obs/robot0_eef_pos"], demo["actions"][:, 3:]])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"env_args": {"type": 2}}, "whose env_args name a robosuite task"),
        ({"env_args": {"env_name": "os.system"}}, "robosuite has no task 'os.system'"),
        ({"env_args": {"env_version": "2.0.0"}}, "1.4 and 1.5 are supported"),
        ({"env_args": {"env_name": "Stack"}}, "obs/object in edited.hdf5 is not what Stack"),
        ({"env_kwargs": {"controller_configs": "/tmp/osc.json"}}, "only plain names"),
        ({"env_kwargs": {"gripper_types": "${oc.env:HOME}"}}, "only plain names"),
        ({"env_kwargs": {"controller_configs": {"type": "WHOLE_BODY_IK"}}}, "WHOLE_BODY_IK is not supported"),
        ({"env_kwargs": {"colour": 1}}, "cannot build Lift"),
        ({"actions": lambda demo: demo["actions"][:, :4]}, "actions of 4 columns, but Lift takes 7"),
        ({"actions": poses}, "are poses of the hand"),
        ({"obs/object": lambda demo: demo["obs/object"][:][:, ::-1]}, "obs/object in edited.hdf5 is not what Lift"),
        ({"drop": ["obs/object", "states"]}, "has no obs/object, and no 'states'"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(lift, refused, changes, expected):
    assert expected in refused("train", "task=robomimic", f"data.path={edited(lift, **changes)}", *TINY)


def test_the_fix_for_absolute_actions_works(lift, refused):
    path = edited(lift, actions=poses)
    fix = refused("train", "task=robomimic", f"data.path={path}", *TINY).split()[-1]
    assert not Robomimic("Lift", kwargs=build(path, "task=robomimic", fix)[0].config.env["kwargs"]).takes_increments


def test_other_mistakes_are_refused(lift, robot, refused):
    train = "train", "task=robomimic", *TINY
    assert "needs a robomimic HDF5 file" in refused(*train, f"data.path={robot}")
    assert "Did you mean 'sideview_image'" in refused(*train, f"data.path={lift}", "data.obs_keys=[side_image]")
    other = edited(lift, env_kwargs=settings(kp=50))
    assert "other controller_configs" in refused(*train, f"data.path={lift}", f"data.more_paths=[{other}]")


def test_the_error_names_what_to_install(monkeypatch):
    for installed, version, kwargs, fix in [
        ("1.4.1", "1.5", OLD, "robosuite==1.5.1"),
        ("1.3.2", "1.4", OLD, "robosuite==1.5.1"),
        ("1.5.1", "1.4", OLD | {"robots": ["Sawyer"]}, "robosuite==1.4.1"),
    ]:
        monkeypatch.setattr(simulator.robosuite(), "__version__", installed)
        with pytest.raises(UserError, match=fix):
            Robomimic("Lift", version, kwargs)
    simulator.robosuite.cache_clear()
    monkeypatch.setitem(sys.modules, "robosuite", None)
    with pytest.raises(UserError, match=r"\.\[robomimic\]"):
        Robomimic("Lift", kwargs=OLD)
    monkeypatch.setattr(mujoco, "__version__", "3.10.0")
    with pytest.raises(UserError, match=r"mujoco<3\.10"):
        Robomimic("Lift", kwargs=OLD)
