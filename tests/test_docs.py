"""The README and the manual stay in step with the code: their links lead somewhere, and their commands run."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import diffpolicy
from diffpolicy.cli import serve
from diffpolicy.cli.main import main
from diffpolicy.registry import DENOISERS, MODALITIES, OBJECTIVES
from tests.data import writers
from tests.helpers import ROOT, TINY, robot_data, write_zarr
from tests.interop import foreign

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
OURS = re.compile(r"(?:^|&& )(?:python (train|eval)\.py|diffpolicy (\w+)|(?:srun )?torchrun .*?(train)(?:\.py)?) (.*)")
# These need the network, a cluster, or data and backbones that the pages leave to the reader. Each has its own tests.
ONLY_CHECKED = (
    "pretrained",
    "dinov2",
    "metaworld",
    "task=kitchen",
    "so101",
    "SO101_RUN",
    "task=robomimic",
    "KITCHEN_RUN",
    "ALOHA_DATA",
    "TEXT_RUN",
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_links_every_page():
    assert {page.name for page in PAGES[2:]} <= set(re.findall(r"docs/(\w+\.md)", PAGES[0].read_text()))


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/settings_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run scripts/settings_reference.py"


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
        assert main(["train", "task=custom", "data.path=PATH", "run_dir=OWN_RUN", *TINY]) == 0
        assert main(["train", "data.path=PATH", "run_dir=RUN_DIR", *TINY]) == 0
        Path("OTHER_RUN_DIR").symlink_to("RUN_DIR")

        weights = foreign.prefixed("model.", foreign.new_unet(2, 40)[1])
        config = foreign.low_dim_config(20, 2) | {"task": {"env_runner": {"_target_": "PushTKeypointsRunner"}}}
        ckpt = foreign.write_ckpt(config, model=weights | foreign.LinearNormalizer(obs=20, action=2).weights())
        Path("checkpoints").mkdir()
        Path(ckpt).rename("checkpoints/latest.ckpt")

        (task,) = blocks(ROOT / "docs/configuration.md", "yaml")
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
        if any(word in line for word in ONLY_CHECKED):
            arguments = [*(a for a in arguments if not a.startswith("init_from")), "--cfg"]
        elif command in SHORT:
            lacks_simulator = command == "train" and ("task=custom" in line or "my_robot" in line)
            short = [s for s in SHORT[command] if not (lacks_simulator and s.startswith("env."))]
            arguments = [
                a for a in arguments if a.partition("=")[0] not in {s.partition("=")[0] for s in short}
            ] + short
        if command == "serve":
            with pytest.raises(Listening):
                main([command, *arguments, "--host", "127.0.0.1", "--port", "0"])
        else:
            assert main([command, *arguments]) == 0, line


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


def test_the_python_page_runs(scratch_registries, capsys):
    namespace = {}
    for block in blocks(ROOT / "docs/python.md", "python"):
        exec(block, namespace)
    assert Path("outputs/reach/checkpoints/step_00000030").is_dir()
    assert namespace["policy"].denoiser.hidden.out_features == 32
    assert "Did you mean 'train.steps'?" in capsys.readouterr().out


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
    assert [type(objective).__name__ for objective in policy.objectives.values()] == ["FeaturePenalty"]


def reading_order():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Reading order")[2].partition("\n## ")[0]
    return [ROOT / "diffpolicy" / name for name in re.findall(r"`([\w/]+\.py)`", section)]


def test_the_reading_order_names_files_that_exist():
    files = reading_order()
    assert len(set(files)) == len(files) > 10
    assert [file for file in files if not file.is_file()] == []


def test_the_reading_order_is_under_2500_lines():
    assert sum(len(file.read_text().splitlines()) for file in reading_order()) < 2500
