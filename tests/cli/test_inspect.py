import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from diffpolicy import UserError, advise, inspect, load
from diffpolicy.cli.main import main
from diffpolicy.config.compose import Overrides
from diffpolicy.inspection.train_command import _key_list
from tests.data.writers import write_buffer, write_npz, write_robomimic
from tests.helpers import ROOT, TINY, reference_file, robot_data, write_zarr
from tests.inspection.sources import recording


def suggested(capsys, path, *flags):
    """The arguments of each command that is printed, as bash reads them."""
    assert main(["inspect", str(path), *flags]) == 0
    output = capsys.readouterr().out
    assert all(character.isprintable() for character in output.replace("\n", ""))
    if not shutil.which("bash"):
        pytest.skip("needs bash")
    lines = [line for line in output.splitlines() if " data.path=" in line]
    words = [subprocess.check_output(["bash", "-c", rf"printf '%s\0' {line}"], text=True) for line in lines]
    return [text.split("\0")[2:-1] for text in words]


def test_json_is_alone_on_stdout_and_needs_no_torch(robot, tmp_path):
    code = "import sys; from diffpolicy.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "inspect", str(robot), "--json", "--html", str(tmp_path / "page.html")]
    report = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert any("fewer than 16 frames" in problem for problem in report.pop("problems"))
    assert [row["frames"] for row in report.pop("episode_table")] == [8, 6, 6]
    assert [row["name"] for row in report.pop("actions")] == ["action[0]", "action[1]", "action[2]"]
    assert report == {
        "topics": [],
        "exclude": [],
        "trials": None,
        "format": "zarr",
        "episodes": 3,
        "frames": 20,
        "keys": {
            "action": {"shape": [3], "dtype": "float32", "kind": "vector"},
            "joints": {"shape": [4], "dtype": "float32", "kind": "vector"},
            "wrist.rgb": {"shape": [16, 20, 3], "dtype": "uint8", "kind": "image"},
        },
    }


@pytest.mark.parametrize(
    ("arrays", "episodes", "cause"),
    [
        (None, 0, "does not exist"),
        ({"action": np.eye(20)}, 2, "no observations"),
        ({"action": np.full((20, 2), np.nan), "state": np.eye(20)}, 2, "not finite"),
    ],
)
def test_what_cannot_be_trained_on_fails_with_json_too(arrays, episodes, cause, capsys, refused):
    if arrays:
        write_zarr("data.zarr", arrays, [10, 20])
    assert main(["inspect", "data.zarr", "--json"]) != 0
    report = json.loads(capsys.readouterr().out)
    assert (report["episodes"], cause in report["problems"][0]) == (episodes, True)
    assert cause in refused("inspect", "data.zarr")


def test_the_function_returns_what_the_command_prints(capsys):
    path = write_zarr("data.zarr", robot_data(), [20])
    assert inspect([robot_data()]) == inspect(path) | {"format": "arrays"}
    Path("data.zarr/data/action/0.0").unlink()  # which the reader warns about
    report = inspect(path)
    assert capsys.readouterr().out == ""
    assert main(["inspect", "data.zarr", "--json"]) == 0
    assert report == json.loads(capsys.readouterr().out)
    assert any("chunks of 'action'" in problem for problem in report["problems"])


def test_the_function_raises_only_for_data_that_does_not_open():
    assert "no observations" in inspect([{"action": np.eye(20)}])["problems"][0]
    with pytest.raises(UserError, match="does not exist"):
        inspect("nowhere")


def test_an_action_under_another_name_can_still_be_trained_on(capsys):
    path = write_zarr("data.zarr", {"motors": np.eye(20, 2), "state": np.eye(20)}, [10, 20])
    assert suggested(capsys, path) == [
        ["data.path=data.zarr", f"data.{name}=[KEY]"] for name in ("action_keys", "action_from")
    ]


def test_the_suggested_commands_train_past_what_is_broken(capsys, tmp_path):
    data = robot_data()
    data["action"][9, 1] = np.inf
    data["force"] = np.full((20, 2), np.nan)
    data["it's \x1b[31m, ${x} \u202e"] = data.pop("joints")
    path = write_zarr(tmp_path / "my 'data', $HOME \x1b]0;.zarr", data, [8, 14, 20])
    short, spelt_out = suggested(capsys, path)
    assert "data.exclude=[1]" in short and spelt_out[:-1] == short
    for n, command in enumerate((short, spelt_out)):
        assert main(["train", *command, f"run_dir=run{n}", *TINY]) == 0


def test_the_suggested_commands_exclude_by_the_datasets_own_numbers_and_hide_object_state(capsys):
    episodes = recording(4, frames=60)
    episodes[2]["camera"][5:28] = 0  # between the probed frames
    path = write_robomimic(Path("demos.hdf5"), episodes)
    with h5py.File(path, "r+") as file:
        for n, episode in enumerate(episodes):
            file[f"data/demo_{n}/obs/object"] = episode["state"] ** 2
            file.move(f"data/demo_{n}", f"data/demo_{10 * n + 5}")
    assert not any("exclude" in word for word in suggested(capsys, path)[0])
    short, spelt_out = suggested(capsys, path, "--all")
    assert "data.exclude=[25]" in short
    for n, command in enumerate((short, spelt_out)):
        assert main(["train", *command, f"run_dir=run{n}", *TINY]) == 0
        output = capsys.readouterr().out
        assert "2 to train on" in output and "1 to validate" in output
        assert "obs/object" not in load(f"run{n}").spec.observations


def test_a_folder_for_each_task_is_joined_and_numbered_as_training_does(capsys, monkeypatch):
    monkeypatch.setattr("diffpolicy.modalities.text._embed", lambda model, texts: np.eye(len(texts), 4, dtype="f4"))
    episodes = recording(6, frames=30)
    episodes[4]["state"][7] = np.nan
    Path("tasks").mkdir()
    write_npz(Path("tasks/go_left"), episodes[:3])
    write_buffer(
        Path("tasks/go_right.zarr"), [{key: each[key] for key in ("action", "state")} for each in episodes[3:]]
    )
    report = inspect("tasks")
    assert (report["episodes"], report["exclude"], report["keys"]["task"]["kind"]) == (6, [4], "text")
    assert any("leaves out 'camera'" in problem for problem in report["problems"])
    assert {start["episode"] for start in advise("tasks")["starts"]} <= set(range(6))
    short, spelt_out = suggested(capsys, "tasks", "--html", "page.html")
    assert short == ["data.path=tasks", "data.exclude=[4]"] and "data.obs_keys=[state,task]" in spelt_out
    assert main(["train", *spelt_out, "run_dir=run", *TINY]) == 0
    assert load("run").spec.metadata["observations"]["task"]["sentences"] == ["go left", "go right"]


def test_any_key_survives_the_command_line():
    keys = [
        "a.b/c-d",
        "null",
        "True",
        "1",
        "1e3",
        "a b",
        "a,b]",
        "手",
        "a'b",
        'a"b',
        "a\\",
        'a\\"b',
        "${a}",
        "\\${a}",
        "a\\b",
    ]
    settings, _ = Overrides.parse([f"data.obs_keys={_key_list(keys)}"]).compose()
    assert settings["data"]["obs_keys"] == keys


def test_a_page_replaces_only_an_earlier_page(robot, tmp_path, refused):
    for _ in range(2):
        assert main(["inspect", str(robot), "--html", "new/page.html"]) == 0
    (tmp_path / "mine.html").write_text("<p>mine")
    assert "already exists" in refused("inspect", robot, "--html", "mine.html")
    assert (tmp_path / "mine.html").read_text() == "<p>mine"


def test_the_human_demonstrations_raise_nothing_though_their_angle_wraps(capsys):
    assert main(["inspect", str(reference_file("datasets/pusht/pusht_cchi_v7_replay.zarr")), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["episodes"], report["frames"]) == (206, 25650)
    assert report["problems"] == []


@pytest.mark.parametrize(
    ("name", "episodes", "frames", "problem", "trainable"),
    [
        ("g1_bottle", 2, 736, "98 of the 100", True),
        ("screwdriver_no_videos", 5, 1217, "observation.images.top", True),
        ("franka_reach/aggr_dataset.hdf5", 19, 2280, "360 rows", True),
        ("broken_no_obs", 2, 81, "no observations", False),
        ("broken_lfs_pointers/v21_apple_storage", 0, 0, "git lfs pull", False),
    ],
)
def test_real_datasets_are_counted_by_their_files(name, episodes, frames, problem, trainable, capsys):
    status = main(["inspect", str(reference_file(f"datasets/{name}")), "--json", "--html", "page.html"])
    report = json.loads(capsys.readouterr().out)
    assert (report["episodes"], report["frames"], status == 0) == (episodes, frames, trainable)
    assert any(problem in text for text in report["problems"])
