"""`diffpolicy demos`"""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from diffpolicy.cli.help import command_line
from diffpolicy.console import say
from diffpolicy.data.zarr_writer import write_replay_buffer
from diffpolicy.envs.pusht_demos import DEMOS_VERSION, record_demonstrations
from diffpolicy.errors import require

DATA = Path("data")


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(
        "diffpolicy demos", description="Record the scripted Push-T expert as a zarr replay buffer."
    )
    parser.add_argument(
        "--episodes", type=int, default=200, help="successful episodes to record (default: %(default)s)"
    )
    parser.add_argument("--images", action="store_true", help="record 96 x 96 frames too")
    parser.add_argument("--output", type=Path, help="a new folder (default: under data/, where training finds it)")
    options = parser.parse_args(arguments)
    require(0 < options.episodes <= 50_000, "--episodes must be 1 to 50000: later seeds are for evaluation.")
    if options.output:
        path = options.output.expanduser()
        _record(path, options.episodes, options.images)
    else:
        path = built_in_demonstrations(options.episodes, options.images)
    task = {"task": "pusht_image"} if options.images else {}
    say(f"{options.episodes} demonstrations are in {path}. To train on them:")
    say(f"  {command_line('train', **task, **{'data.path': path})}")


def built_in_demonstrations(episodes: int, with_images: bool) -> Path:
    """Recorded on first use, and kept under `data/`."""
    path = DATA / f"pusht_scripted_v{DEMOS_VERSION}_{episodes}{'_images' * with_images}.zarr"
    if not path.exists():
        DATA.mkdir(exist_ok=True)
        with FileLock(DATA / ".lock"):  # runs that start together record once
            if not path.exists():
                say(f"Recording {episodes} Push-T demonstrations. Later runs reuse them.")
                _record(path, episodes, with_images)
    return path


def _record(path: Path, episodes: int, with_images: bool) -> None:
    attributes: dict[str, str | int] = {
        "format_version": 1,
        "recorded_by": "diffpolicy's scripted Push-T expert",
    }
    write_replay_buffer(path, record_demonstrations(episodes, with_images), attributes)
