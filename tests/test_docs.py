"""The README and the manual stay in step with the code: their links lead somewhere, and their commands run."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import diffpolicy
from diffpolicy.cli import serve
from diffpolicy.cli.main import main
from diffpolicy.registry import DENOISERS, MODALITIES, OBJECTIVES
from diffpolicy.training.loop import TrainingLoop
from diffpolicy.utils.random import new_generator
from tests.data import writers
from tests.helpers import ROOT, TINY, robot_data, write_zarr
from tests.interop import foreign

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
OURS = re.compile(r"(?:^|&& )(?:python (train|eval)\.py|diffpolicy (\w+)|(?:srun )?torchrun .*?(train)(?:\.py)?) (.*)")
# These need the network, a cluster, or data and backbones that the pages leave to the reader. Each has its own tests.
ONLY_CHECKED = (
    "dinov2",
    "metaworld",
    "task=kitchen",
    "so101",
    "SO101_RUN",
    "task=robomimic",
    "ALOHA_DATA",
    "TRIALS",
    "init_from=outputs/imported",
)
NOT_RUN = ("hf://", "download", "submitit_slurm", "outputs/train/my_run")
PUSHT_NAMES = ("data/pusht/pusht_cchi_v7_replay.zarr", "PATH", "NEW_DATA")
SHORT = {
    "train": [*TINY, "env.max_steps=3"],
    "eval": ["eval.episodes=2", "eval.videos=1", "env.max_steps=6"],
    "improve": ["improve.episodes=2", "improve.steps=1", "eval.episodes=1", "env.max_steps=6"],
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    for match in filter(None, map(OURS.search, lines)):
        yield [match[1] or match[2] or match[3], *shlex.split(match[4], comments=True)]


OTHER_READMES = [*ROOT.glob("[!.]*/README.md"), *ROOT.glob("plugins/*/README.md")]


@pytest.mark.parametrize("page", PAGES + OTHER_READMES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_links_every_page():
    assert {page.name for page in PAGES[3:]} <= set(re.findall(r"docs/(\w+\.md)", PAGES[0].read_text()))


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/settings_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run scripts/settings_reference.py"


def arm_episodes():
    """Smooth position targets, dense enough for waypoints to be interpolated and chunks to be joined."""
    times = np.linspace(0, 3, 121)[:, None]
    paths = [size * np.sin(times + size) for size in np.random.default_rng(0).uniform(1, 2, (4, 3))]
    return [{"state": path[:-1], "action": path[1:]} for path in paths]


@pytest.fixture(scope="module")
def readers_files(pusht, tmp_path_factory):
    """Small stand-ins for everything that the pages' commands name."""
    folder = tmp_path_factory.mktemp("reader")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in PUSHT_NAMES:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).symlink_to(pusht)
        for name in ("lab", "kitchen", "my_robot"):
            writers.write_lerobot(Path(name), writers.make_episodes())
        Path("sim.hdf5").symlink_to("lab")
        writers.write_buffer(Path("arm.zarr"), arm_episodes())
        assert main(["train", "data.path=arm.zarr", "run_dir=ARM_RUN", *TINY]) == 0
        assert main(["train", "data.path=PATH", "run_dir=RUN_DIR", *TINY]) == 0
        Path("OTHER_RUN_DIR").symlink_to("RUN_DIR")

        weights = foreign.prefixed("model.", foreign.new_unet(2, 40)[1])
        config = foreign.low_dim_config(20, 2) | {"task": {"env_runner": {"_target_": "PushTKeypointsRunner"}}}
        ckpt = foreign.write_ckpt(config, model=weights | foreign.LinearNormalizer(obs=20, action=2).weights())
        Path("checkpoints").mkdir()
        Path(ckpt).rename("checkpoints/latest.ckpt")

        task, *_ = blocks(ROOT / "docs/training.md", "yaml")
        Path("my_conf/task").mkdir(parents=True)
        Path("my_conf/task/my_robot.yaml").write_text(task)
        episodes = [
            {"joints": e["state"], "wrist": e["camera"], "action": e["action"]} for e in writers.make_episodes()
        ]
        writers.write_buffer(Path("demos/arm.zarr"), episodes)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if list(commands(page))], ids=lambda page: page.name)
def test_the_commands_run(page, readers_files, tmp_path, monkeypatch):
    shutil.copytree(readers_files, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(serve, "_announce", stop_once_listening)
    for command, *arguments in commands(page):
        line = " ".join([command, *arguments])
        if any(word in line for word in NOT_RUN):
            continue
        if command != "serve" and any(word in line for word in ONLY_CHECKED):
            arguments = [*(a for a in arguments if not a.startswith("init_from")), "--cfg"]
        elif command in SHORT:
            lacks_simulator = command == "train" and ("data.path=lab" in line or "my_robot" in line)
            short = [s for s in SHORT[command] if not (lacks_simulator and s.startswith("env."))]
            arguments = [
                a for a in arguments if a.partition("=")[0] not in {s.partition("=")[0] for s in short}
            ] + short
        if command == "serve":
            with pytest.raises(Listening):
                main([command, *arguments, "--host", "127.0.0.1", "--port", "0"])
        else:
            assert main([command, *arguments]) == 0, line
    if page.name == "export.md":  # here, since an export is slow
        assert_the_onnx_loop_acts_as_an_agent(page)


def assert_the_onnx_loop_acts_as_an_agent(page):
    (loop,) = blocks(page, "python")
    exec(loop, example := {})
    policy, generator = diffpolicy.load("ARM_RUN", "cpu"), new_generator(0)
    assert policy.spec.continuity.steps > 0
    agent, controller = policy.agent(seed=0), example["Controller"](example["about"])
    same_noise = SimpleNamespace(standard_normal=lambda shape, _: torch.randn(shape, generator=generator).numpy())
    for state in arm_episodes()[0]["state"]:
        action = example["act"](controller, {"state": state}, same_noise)
        np.testing.assert_allclose(action, agent.act({"state": state}), atol=1e-3)


class Listening(Exception):
    """Ends `serve`, which would otherwise run until Ctrl-C."""


def stop_once_listening(options, metadata, port):
    raise Listening


@pytest.fixture
def scratch_registries(monkeypatch):
    """What a page registers is forgotten after the test."""
    for registry in (DENOISERS, MODALITIES, OBJECTIVES):
        registry.names()  # imports the built-in ones
        monkeypatch.setattr(registry, "_factories", dict(registry._factories))


def test_training_from_python_runs(capsys):
    (block,) = blocks(ROOT / "docs/training.md", "python")
    exec(block, {})
    assert Path("outputs/reach/checkpoints/step_00000030").is_dir()
    assert float(capsys.readouterr().out.splitlines()[-1]) > 0


def test_the_robots_loop_runs(readers_files):
    Path("RUN_DIR").symlink_to(readers_files / "RUN_DIR")
    (block,) = blocks(ROOT / "docs/robot.md", "python")
    exec(block, example := {})
    assert example["action"].shape == (2,)


def test_the_documented_components_train(scratch_registries, train):
    page = ROOT / "docs/extending.md"
    for block in blocks(page, "python")[1:]:
        exec(block, {})
    scan = np.random.default_rng(0).uniform(1, 9, (20, 1440)).astype(np.float32)
    data = write_zarr(Path("lidar.zarr"), robot_data() | {"scan": scan}, [8, 14, 20])
    (objectives,) = re.findall(r"`'(objectives=.*?)'`", page.read_text())
    run = train(f"data.path={data}", "denoiser=linear", "denoiser.bias=false", objectives, "train.accumulation=2")
    policy = diffpolicy.load(run, "cpu")
    assert policy.denoiser.layer.bias is None
    assert policy.spec.observations["scan"]["name"] == "lidar"
    assert [type(each).__name__ for each in policy.objectives.values()] == ["ColourCentroids", "FeaturePenalty"]


def reading_order():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Reading order")[2].partition("\n## ")[0]
    return re.findall(r"`([\w/]+\.py)`", section)


def test_the_reading_order_names_files_that_exist():
    names = reading_order()
    assert len(set(names)) == len(names)
    assert [name for name in names if not (ROOT / "diffpolicy" / name).is_file() and not (ROOT / name).is_file()] == []


def test_the_reading_order_has_every_file_that_a_step_and_an_act_run(monkeypatch):
    files, run = set(), TrainingLoop.run

    def trace(frame, event, argument):
        files.add(frame.f_code.co_filename)

    def run_traced(loop):
        sys.setprofile(trace)
        return run(loop)

    def save_untraced(loop):
        sys.setprofile(None)  # the steps are over
        save(loop)

    save, episodes = TrainingLoop._save, arm_episodes()
    monkeypatch.setattr(TrainingLoop, "run", run_traced)
    monkeypatch.setattr(TrainingLoop, "_save", save_untraced)
    try:
        agent = diffpolicy.train(episodes, {"train.steps": 1, "device": "cpu"}).agent(seed=0)
        sys.setprofile(trace)
        for state in episodes[0]["state"][:30]:
            agent.act({"state": state})
    finally:
        sys.setprofile(None)
    ours = [Path(file).relative_to(ROOT) for file in files if Path(file).is_relative_to(ROOT)]
    names = {file.as_posix().removeprefix("diffpolicy/") for file in ours if file.parts[0] in ("diffpolicy", "client")}
    assert {"training/optimizer.py", "policy/agent.py"} <= names
    assert names - set(reading_order()) == set()
