"""The README and the manual stay in step with the code: their links lead somewhere, and their commands run."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from diffpolicy.cli import serve
from diffpolicy.cli.main import main
from diffpolicy.registry import DENOISERS
from tests.data import writers
from tests.helpers import ROOT, TINY
from tests.interop import foreign

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
OURS = re.compile(r"(?:^|&& )(?:python (train|eval)\.py|diffpolicy (\w+)|(?:srun )?torchrun .*?(train)(?:\.py)?) (.*)")
# These need the network, a cluster, or data and backbones that the pages leave to the reader. Each has its own tests.
ONLY_CHECKED = ("pretrained", "dinov2", "metaworld", "init_from=outputs/imported")
NOT_RUN = ("hf://", "download", "submitit_slurm", "outputs/train/my_run")
PUSHT_NAMES = ("data/pusht/pusht_cchi_v7_replay.zarr", "PATH", "NEW_DATA")
SHORT = {
    "train": [*TINY, "env.max_steps=3"],
    "eval": ["eval.episodes=2", "eval.videos=1", "env.max_steps=6"],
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
    monkeypatch.setattr(serve, "_serve_until_stopped", listen_briefly)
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
        assert main([command, *arguments]) == 0, line


async def listen_briefly(server, options):
    async with server.listen(options.host, 0) as port:
        assert port


def test_the_documented_denoiser_trains(train, tmp_path, monkeypatch):
    monkeypatch.setattr(DENOISERS, "_factories", dict(DENOISERS.names() and DENOISERS._factories))
    exec(blocks(ROOT / "docs/extending.md", "python")[1], {})
    (tmp_path / "mine/denoiser").mkdir(parents=True)
    (tmp_path / "mine/denoiser/linear.yaml").write_text("name: linear\nbias: true\n")
    assert "name: linear" in (train("--config-dir", "mine", "denoiser=linear") / "config.yaml").read_text()
