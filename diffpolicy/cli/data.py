"""`view`, `advise`, `demos`, `download` and `cache`: the short commands on recordings."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import diffpolicy
from diffpolicy.cli.help import new_parser
from diffpolicy.cli.output import say
from diffpolicy.config.settings import DataSettings
from diffpolicy.data.cache import housekeeping
from diffpolicy.data.io.download import PUSHT_MEMBER, PUSHT_URL, download_dataset
from diffpolicy.envs.demos import expert_for_task
from diffpolicy.utils.commands import command_line


def run_view(arguments: Sequence[str]) -> None:
    parser = new_parser("view")
    add = parser.add_argument
    add("path", metavar="PATH", help="a run folder, a checkpoint or a policy folder; or a dataset alone")
    add("--data", metavar="PATH", help="recorded trials or another dataset, in place of the run's own")
    add("--episodes", type=int, nargs="+", metavar="N", help="default: up to three, held out or else failed")
    add("--compare", metavar="OTHER", help="a second policy, whose plans are laid over the first's")
    add("--output", metavar="FILE.rrd", help="save it there, and open no window")
    add("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best present)")
    options = parser.parse_args(arguments)
    diffpolicy.view(**vars(options))
    if options.output:
        say(f"Saved     {options.output}  Open it with `rerun`, of the same version.", style="bold")


def run_advise(arguments: Sequence[str]) -> None:
    parser = new_parser("advise")
    add = parser.add_argument
    add("path", metavar="PATH", help="a run folder, or a dataset of demonstrations")
    add("--trials", metavar="DIR", help="recorded rollouts of the policy, which show where it fails")
    add("--successes", type=int, nargs="*", metavar="N", help="the trials that succeeded, if they do not say")
    add("--count", type=int, default=10, metavar="N", help="how many you will record (default: %(default)s)")
    add("--output", default="record_next.png", metavar="FILE.png", help="the pictures (default: %(default)s)")
    options = parser.parse_args(arguments)
    from diffpolicy.inspection.advice import captions

    for caption in captions(diffpolicy.advise(**vars(options))):
        say(caption.replace("\n", "\n   "))
    if not options.trials:
        say("\nThese are only starts that were demonstrated. Add --trials DIR to find those where the policy fails.")
    say(f"\nPictures  {options.output}", style="bold")


def run_demos(arguments: Sequence[str]) -> None:
    parser = new_parser("demos")
    tasks = "pusht (the default), so101, so101_stack, so101_colours, or a Meta-World task such as assembly-v3"
    parser.add_argument("--task", default="pusht", help=tasks)
    parser.add_argument("--episodes", type=int, help="successful episodes to record (default: 200; arms: 50)")
    parser.add_argument("--images", action="store_true", help="record the cameras too")
    parser.add_argument("--output", type=Path, help="a new folder (default: under data/, where training finds it)")
    options = parser.parse_args(arguments)
    expert = expert_for_task(options.task)
    episodes = expert.default_episodes if options.episodes is None else options.episodes
    cameras = expert.cameras if options.images else []
    path = expert.record(episodes, cameras, options.output and options.output.expanduser())
    say(f"{episodes} demonstrations are in {path}. To train on them:")
    say(f"  {command_line('train', **expert.train_settings(options.images), **{'data.path': path})}")


def run_download(arguments: Sequence[str]) -> None:
    parser = new_parser("download")
    parser.add_argument("dataset", choices=["pusht"], help="pusht: 206 human demonstrations (Chi et al., 2023)")
    parser.add_argument("--output", type=Path, default="data", help="the folder to unpack into (default: %(default)s)")
    parser.add_argument("--url", default=PUSHT_URL, help="a mirror of the official archive")
    options = parser.parse_args(arguments)
    path = download_dataset(options.url, PUSHT_MEMBER, options.output.expanduser())
    say(f"The dataset is in {path}. To train on it:\n  {command_line('train', **{'data.path': path})}")


def run_cache(arguments: Sequence[str]) -> None:
    parser = new_parser("cache")
    parser.add_argument("folder", type=Path, nargs="?", help="a run's data.cache_dir (default: the usual ones)")
    parser.add_argument("--clear", action="store_true", help="remove all that no running process uses")
    options = parser.parse_args(arguments)
    usual = [DataSettings().cache_dir, housekeeping.user_cache_dir()]
    for cache_dir in filter(None, [options.folder] if options.folder else usual):
        if options.clear:
            housekeeping.evict(cache_dir, sum(housekeeping.unused_files(cache_dir).values()))
        _list(cache_dir)


def _list(cache_dir: Path) -> None:
    files = housekeeping.cached_files(cache_dir)
    total = sum(stat.st_size for stat in files.values())
    say(f"{cache_dir}: {total / 1e6:,.0f} MB of at most {housekeeping.limit_bytes() / 1e6:,.0f}", style="bold")
    for folder in dict.fromkeys(file.parent for file in files):
        stats = [stat for file, stat in files.items() if file.parent == folder]
        about = (folder / housekeeping.ABOUT).read_text("utf-8") if (folder / housekeeping.ABOUT).exists() else "?"
        size, used = sum(stat.st_size for stat in stats), date.fromtimestamp(stats[-1].st_mtime)
        say(f"{size / 1e6:10,.0f} MB  {folder.name}  used {used}, last filled with {about}")
