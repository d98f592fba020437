"""An episode that is scored as held out was not trained on."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from diffpolicy.cli.main import main
from diffpolicy.config.stored import read_config
from diffpolicy.data.split import hold_out
from tests.faults.arm import STATE, arm, one_with, train, warnings, write_arm

EPISODES = arm(10, length=24)
HELD_OUT = hold_out(range(10), 0.2)[1]


def score(*overrides):
    shutil.rmtree("out", ignore_errors=True)
    assert main(["eval", "checkpoint=run", "output_dir=out", *overrides]) == 0
    return json.loads(Path("out/offline.json").read_text())["action_error"]


@pytest.fixture
def run(tmp_path_factory, monkeypatch):
    """Trained once. The run knows its data by an absolute path, so each test gets a fresh copy in the same place."""
    folder, saved = (tmp_path_factory.getbasetemp() / name for name in ("held_out", "held_out_saved"))
    shutil.rmtree(folder, ignore_errors=True)
    if not saved.exists():
        train(write_arm(folder / "d", EPISODES), "data.val_fraction=0.2", name=folder / "run")
        folder.rename(saved)
    monkeypatch.chdir(shutil.copytree(saved, folder, symlinks=True))
    return folder / "run"


@pytest.mark.parametrize("new_first", [False, True])
def test_recording_more_into_the_same_path_changes_no_figure(run, new_first):
    before, new = score(), arm(5, length=24, seed=1)
    write_arm(Path("d"), new + EPISODES if new_first else EPISODES + new)
    assert score() == before


def test_held_out_episodes_that_are_gone_are_missed(run, capsys, refused):
    Path(f"d/data/chunk-000/episode_{HELD_OUT[0]:06d}.parquet").unlink()
    score()
    assert one_with(warnings(capsys), "lost or changed 1")
    write_arm(Path("d"), arm(10, seed=1))
    assert "data.path=PATH" in refused("eval", "checkpoint=run")


def test_a_run_without_fingerprints_is_not_scored_on_a_split_drawn_anew(run, refused):
    before = score()
    (run / "episodes.json").unlink(missing_ok=True)
    assert score() == before
    write_arm(Path("d"), EPISODES + arm(5, seed=1))
    assert "data.episodes" in refused("eval", "checkpoint=run")


def test_trained_on_episodes_are_known_under_another_path_and_stride(run, capsys):
    trained = [episode for number, episode in enumerate(EPISODES) if number not in HELD_OUT]
    score(f"data.path={write_arm(Path('copy'), arm(2, seed=1) + trained[:3])}", "data.stride=2")
    assert one_with(warnings(capsys), "trained on 3 of these", "episodes 2, 3, 4")


def test_a_fine_tune_is_told_what_its_source_was_trained_on(run, capsys):
    episode = min(set(range(10)) - set(HELD_OUT))
    train("d", "init_from=run", f"data.val_episodes=[{episode}]", name="tuned")
    assert one_with(warnings(capsys), f"init_from was trained on episode {episode}")


@pytest.mark.parametrize("layout", ["new ones first", "beside new data", "with another vector"])
def test_a_fine_tune_keeps_each_of_its_sources_episodes_on_its_side(run, layout):
    new, others = arm(8, length=24, seed=1), []
    if layout == "new ones first":
        write_arm(Path("d"), new + EPISODES)
    elif layout == "beside new data":
        others = [f"data.path={write_arm(Path('new'), new)}", "data.more_paths=[d]"]
    elif layout == "with another vector":
        others = [f"data.obs_keys=[{STATE},part]", f'+data.aliases.part="{STATE}[:2]"']
    train("d", "init_from=run", *others, "train.stop_at=1", name="tuned")
    held_out = read_config(Path("tuned"))["data"]["val_episodes"]
    added = 8 * (layout in ("new ones first", "beside new data"))
    assert [episode - added for episode in held_out if episode >= added] == HELD_OUT
    assert sum(episode < added for episode in held_out) == added // 8


def test_a_recording_that_is_there_twice_stays_on_one_side_of_the_split(tmp_path, capsys):
    train(write_arm(tmp_path / "d", EPISODES[:5] * 2), "train.stop_at=1")
    assert "8 to train on" in capsys.readouterr().out
    split = json.loads(Path("run/episodes.json").read_text())
    assert (len(split["trained"]), len({*split["trained"], *split["held_out"]})) == (4, 5)
    assert main(["train", "resume=run"]) == 0


def test_a_read_only_run_names_output_dir(run, refused, monkeypatch):
    """Permissions do not bind root, whom tests may run as."""
    make_folder = Path.mkdir

    def refuse_in_run(path, *arguments, **options):
        if path.resolve().is_relative_to(run):
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        make_folder(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", refuse_in_run)
    assert "output_dir=" in refused("eval", "checkpoint=run")
    assert score() > 0
