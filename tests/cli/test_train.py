import codecs
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import diffpolicy
from diffpolicy.cli.main import main
from diffpolicy.config.hydra_context import CONF_DIR, GROUPS
from tests.helpers import TINY, make_policy, newest_checkpoint, random_obs, robot_data, run_script, write_zarr
from tests.recipe.recordings import arm_episodes


def settings(capsys, *arguments):
    capsys.readouterr()
    assert main(["train", "--cfg", *arguments]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_the_first_run_needs_no_data_and_says_where_everything_is(capsys):
    options = [*TINY, "data.demos=2", "eval.episodes=2", "env.max_steps=9"]
    output = run_script("train.py", *options)
    assert "scripted expert" in output
    assert "eval.py checkpoint=outputs/" in output
    places = re.findall(r"^(?:Video|Curves|Checkpoint) +(.+)$", output, re.MULTILINE)
    assert len(places) == 4
    assert all(Path(place).exists() for place in places)

    assert main(["train", *options]) == 0
    assert "Recording" not in capsys.readouterr().out
    assert len(list(Path("outputs").iterdir())) == 2


def test_a_path_alone_trains_an_arm_and_push_ts_own_data_gets_its_simulator(pusht, tmp_path):
    episodes = arm_episodes(4, 30)
    arrays = {key: np.concatenate([each[key] for each in episodes]) for key in episodes[0]}
    for name, path in (("arm", write_zarr(tmp_path / "arm.zarr", arrays, [30, 60, 90, 120])), ("push", pusht)):
        assert main(["train", f"data.path={path}", f"run_dir={name}", "train.stop_at=1"]) == 0
    arm, push = (yaml.safe_load(Path(name, "config.yaml").read_text()) for name in ("arm", "push"))
    assert (arm["choices"]["task"], arm["env"], len(arm["data"]["val_episodes"])) == ("auto", None, 1)
    assert (push["choices"]["task"], push["env"]["name"], push["data"]["val_episodes"]) == ("pusht_state", "pusht", [])
    assert [diffpolicy.load(name).spec.obs_shapes for name in ("arm", "push")] == [{"state": (5,)}] * 2


def test_a_policy_learns_a_simple_robot(train, tmp_path):
    target = np.random.default_rng(0).uniform(100, 200, size=(60, 2)).repeat(3, axis=0)
    path = write_zarr(tmp_path / "reach.zarr", {"target": target, "action": 500 - target}, range(3, 181, 3))
    options = ["policy.horizon=4", "policy.n_action_steps=2", "optimizer.warmup_steps=10", "train.batch_size=32"]
    run_dir = train(f"data.path={path}", *options, "train.steps=200")
    checkpoint = newest_checkpoint(run_dir)
    for place in (run_dir, checkpoint, checkpoint / "policy"):
        action = diffpolicy.load(place).agent(seed=0).act({"target": [120, 180]})
        assert action == pytest.approx([380, 320], abs=6)


@pytest.mark.parametrize("task", ["pusht_keypoints", "pusht_image"])
def test_the_paper_recipe_trains_and_rolls_out(train, pusht, task):
    smaller = ["denoiser.down_dims=[8,16]", "process.inference_steps=5", "eval.episodes=1", "env.max_steps=9"]
    run_dir = train(f"task={task}", "recipe=paper", f"data.path={pusht}", *smaller, "policy.obs_mlp=[]")
    policy = diffpolicy.load(run_dir)
    assert policy.preprocessor.transforms == []
    assert policy.encoder.output_dim == {"pusht_keypoints": 40, "pusht_image": 132}[task]
    assert (run_dir / "rollouts/step_00000002/results.json").exists()


def test_the_paper_recipe_has_the_papers_sizes(capsys):
    keypoints, image = (settings(capsys, "recipe=paper", f"task=pusht_{task}") for task in ("keypoints", "image"))
    assert (keypoints["denoiser"]["down_dims"], keypoints["train"]["batch_size"]) == ([256, 512, 1024], 256)
    assert (image["denoiser"]["down_dims"], image["train"]["batch_size"]) == ([512, 1024, 2048], 64)
    assert (image["encoder"]["name"], image["image"]["crop"], image["image"]["history"]) == ("resnet18", [84, 84], None)


def test_naming_a_denoiser_gives_the_sizes_of_its_option(capsys):
    Path("mine/task").mkdir(parents=True)
    Path("mine/task/arm.yaml").write_text("denoiser: {name: unet}\ndata: {path: arm.zarr}")
    for name in ("mlp", "causal_unet", "unet"):
        expected = settings(capsys, f"denoiser={name}")["denoiser"]
        assert settings(capsys, f"denoiser.name={name}")["denoiser"] == expected
    assert settings(capsys, "--config-dir", "mine", "task=arm")["denoiser"] == expected
    assert settings(capsys, "denoiser=unet_paper", "denoiser.name=unet")["denoiser"]["down_dims"] == [256, 512, 1024]


@pytest.mark.parametrize(
    "option", [f"{g}={path.stem}" for g in GROUPS for path in sorted(CONF_DIR.glob(f"{g}/*.yaml"))]
)
def test_every_option_is_valid_and_in_the_help(capsys, option):
    assert settings(capsys, "task=pusht_state", option, "data.path=x")
    assert main(["train", "--help"]) == 0
    group, name = option.split("=")
    name = {"custom": "auto", "default": "auto"}.get(name, name)  # other names for it
    assert re.search(rf"^  {group} (.*\n   )*.*\b{name}\b", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("train.stesp=5", "Did you mean 'train.steps'"),
        ("tsak=custom", "Did you mean 'task'"),
        ("task=pusht_imgae", "Did you mean 'pusht_image'"),
        ("+task=aloha", "without the plus"),
        ("denoiser=null", "denoiser=null names no option"),
        ("+train.colour=1", "train.colour is not a setting"),
        ("denoiser=unet +denoiser.colour=1", "denoiser.colour is not a setting"),
        ("data.path=ROBOT +denoiser.colour=1", "denoiser.colour is not a setting"),
        ("denoiser=mlp denoiser.down_dims=[8]", "denoiser.down_dims is not a setting"),
        ("train.steps=many", "train.steps=many"),
        ("train.steps=0", "train.steps=0"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("seed=1,2", "Cannot read the setting seed=1,2"),
        ("--steps", "key=value"),
        ("device=cuda:99", "device=cuda:99 is not available"),
        ("data.path=ROBOT policy.horizon=4 policy.n_action_steps=4", "3 is the most"),
        ("data.path=ROBOT process.inference_steps=101", "at most 100"),
        ("process.prediction_type=noise", "'epsilon'"),
        ("data.path=ROBOT denoiser.down_dims=[12]", "multiples of 8"),
        ("denoiser=causal_unet denoiser.padding_mode=reflect", "denoiser.padding_mode=reflect"),
        ("task=custom env.name=pusht", "+env.name"),
        ("task=custom data.path=ROBOT encoder=resnet18", "over 32 pixels"),
        ("task=custom", "Add data.path=PATH"),
        ("data.path=nowhere", "nowhere does not exist"),
        ("task=pusht_state data.path=ROBOT", "With data.path alone"),
        ("task=auto recipe=best", "recipe=best is a preset for Push-T"),
        ("data.path=ROBOT recipe=few_demos", "recipe=few_demos is a preset for Push-T"),
        ("task=kitchen data.path=ROBOT recipe=paper", "recipe=paper is a preset for Push-T"),
        ("resume=nowhere", "not a run folder"),
        ("task=custom data.path=ROBOT data.obs_keys=[joint]", "Did you mean 'joints'"),
        ("task=custom data.path=ROBOT data.action_keys=[wrist.rgb]", "no vector"),
        ("task=custom data.path=ROBOT image.crop=[17,8]", "larger than camera 'wrist.rgb'"),
        ("task=custom data.path=ROBOT +env.name=pusht", "PushT offers"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(refused, robot, tmp_path, arguments, named):
    assert named in refused("train", *[part.replace("ROBOT", str(robot)) for part in arguments.split()])
    assert list(tmp_path.iterdir()) == []


def test_an_existing_folder_is_never_overwritten(train, refused, tmp_path):
    assert "resume=" in refused("train", f"run_dir={train()}")
    assert "not an empty folder" in refused("train", f"run_dir={tmp_path}")


@pytest.mark.parametrize("name", ["my data, [v2]", "данные", "${HOME}", "2024"])
def test_paths_are_taken_as_typed(train, robot, tmp_path, name):
    shutil.copytree(robot, tmp_path / f"{name}.zarr")
    run_dir = train(f"data.path={name}.zarr", "train.stop_at=1", name=name)
    assert main(["train", f"resume='{run_dir}'"]) == 0
    assert newest_checkpoint(run_dir).name == "step_00000002"


def test_a_users_file_never_loses_silently_to_a_built_in_one(tmp_path, refused):
    shutil.copytree(CONF_DIR / "process", tmp_path / "mine/process")
    assert "Rename it" in refused("train", "--config-dir", "mine")


@pytest.mark.parametrize("part", ["process=flow", "denoiser=transformer", "encoder=small_cnn"])
@pytest.mark.parametrize("recipe", ["default", "best", "paper"])
def test_a_recipe_takes_any_part(capsys, recipe, part):
    chosen = settings(capsys, f"recipe={recipe}", "task=pusht_image", part)
    assert chosen[part.split("=")[0]]["name"] == part.split("=")[1]


def test_a_users_own_task_as_notepad_saves_it(tmp_path, capsys):
    (tmp_path / "mine/task").mkdir(parents=True)
    lines = ["# @package _global_", "data:", "  path: robot.zarr", "optimizer:", "  lr: 1e-4", ""]
    (tmp_path / "mine/task/arm.yaml").write_bytes(codecs.BOM_UTF8 + "\r\n".join(lines).encode())
    assert settings(capsys, "--config-dir", "mine", "task=arm")["optimizer"]["lr"] == 1e-4


@pytest.mark.parametrize("options", [[], ["image.shared_encoder=true", "image.resize=[32,32]", "image.letterbox=true"]])
def test_cameras_of_different_sizes(train, tmp_path, options):
    cameras = {"left/rgb": np.full((20, 48, 64, 3), 90, "u1"), "grey": np.full((20, 72, 128, 1), 90, "u1")}
    path = write_zarr(tmp_path / "mixed.zarr", cameras | {"action": robot_data()["action"]}, [10, 20])
    policy = diffpolicy.load(train(f"data.path={path}", *options))
    assert policy.spec.cameras == {"grey": (72, 128, 1), "left/rgb": (48, 64, 3)}
    assert np.isfinite(policy.predict(random_obs(policy, 2, policy.n_obs_steps))).all()


def test_a_tiny_crop_is_warned_about_unless_a_resize_comes_first(tmp_path, capsys):
    path = write_zarr(tmp_path / "d.zarr", {"camera": np.full((2, 480, 640, 3), 90, "u1"), "action": np.eye(2)}, [2])
    make_policy(path, "image.crop=[84,84]")
    assert "keeps about 2%" in capsys.readouterr().out
    make_policy(path, "image.crop=[84,84]", "image.resize=[96,96]")
    assert "Warning" not in capsys.readouterr().out
