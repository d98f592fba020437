"""`diffpolicy demos`"""

import json
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from diffpolicy.cli.help import command_line
from diffpolicy.data.io.zarr_writer import write_replay_buffer
from diffpolicy.envs.metaworld import demos as metaworld_demos
from diffpolicy.envs.metaworld import env as metaworld
from diffpolicy.envs.pusht import demos as pusht_demos
from diffpolicy.registry import Component
from diffpolicy.utils.console import say
from diffpolicy.utils.errors import require

if TYPE_CHECKING:  # it brings torch
    from diffpolicy.config.settings import DataSettings

DATA = Path("data")
PUSHT = "pusht"
MAX_EPISODES = 50_000


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser("diffpolicy demos", description="Record a scripted expert as a zarr replay buffer.")
    parser.add_argument("--task", default=PUSHT, help="pusht (the default), or a Meta-World task such as assembly-v3")
    parser.add_argument("--episodes", type=int, help="successful episodes to record (default: 200; Meta-World: 50)")
    parser.add_argument("--images", action="store_true", help="record 96 x 96 frames too")
    parser.add_argument("--output", type=Path, help="a new folder (default: under data/, where training finds it)")
    options = parser.parse_args(arguments)
    task, with_images = options.task, options.images
    episodes = (200 if task == PUSHT else 50) if options.episodes is None else options.episodes
    require(0 < episodes <= MAX_EPISODES, f"--episodes must be 1 to {MAX_EPISODES}: later seeds are for evaluation.")
    if options.output:
        path = options.output.expanduser()
        _recorder(task, episodes, with_images)(path)
    else:
        path = built_in_demonstrations(episodes, with_images, task)
    if task == PUSHT:
        settings = {"task": "pusht_image"} if with_images else {}
    else:
        settings = {"task": "metaworld_image" if with_images else "metaworld", "env.kwargs.task": task}
    say(f"{episodes} demonstrations are in {path}. To train on them:")
    say(f"  {command_line('train', **settings, **{'data.path': path})}")


def built_in_demonstrations(episodes: int, with_images: bool, task: str = PUSHT) -> Path:
    """Recorded on first use, and kept under `data/`."""
    record = _recorder(task, episodes, with_images)
    version = (pusht_demos if task == PUSHT else metaworld_demos).DEMOS_VERSION
    path = DATA / f"{task}_scripted_v{version}_{episodes}{'_images' * with_images}.zarr"
    if not path.exists():
        DATA.mkdir(exist_ok=True)
        with FileLock(DATA / ".lock"):  # runs that start together record once
            if not path.exists():
                title = "Push-T" if task == PUSHT else task
                say(f"Recording {episodes} {title} demonstrations. Later runs reuse them.")
                record(path)
    return path


def with_demonstrations(data: "DataSettings", env: Component | None) -> "DataSettings":
    """The data settings, with Meta-World's demonstrations if they name none. Those of another task are refused."""
    if not env or env.get("id") != metaworld.ID:
        return data
    task = (env.get("kwargs") or {}).get("task", metaworld.DEFAULT_TASK)
    if not data.path:
        assert data.demos
        path = built_in_demonstrations(data.demos, "image" in (data.obs_keys or ()), task)
        return data.model_copy(update={"path": str(path)})
    recorded = _recorded_task(Path(data.path)) or task
    require(
        recorded == task,
        f"{data.path} shows {recorded}, but rollouts would be of {task}. Add env.kwargs.task={recorded}.",
    )
    return data


def _recorded_task(path: Path) -> str | None:
    try:
        return json.loads((path / ".zattrs").read_bytes())["metaworld_task"]
    except (OSError, ValueError, LookupError, TypeError):  # not recorded by us
        return None


def _recorder(task: str, episodes: int, with_images: bool) -> Callable[[Path], None]:
    attributes: dict[str, str | int] = {"format_version": 1}
    if task == PUSHT:
        recording = pusht_demos.record_demonstrations(episodes, with_images)
        attributes["recorded_by"] = "diffpolicy's scripted Push-T expert"
    else:
        metaworld.check_task(task)
        recording = metaworld_demos.record_demonstrations(task, episodes, with_images)
        attributes |= {"recorded_by": "Meta-World's scripted expert", "metaworld_task": task}
    return partial(write_replay_buffer, episodes=recording, attributes=attributes)
