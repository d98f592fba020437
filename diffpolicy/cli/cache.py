"""`diffpolicy cache`"""

from argparse import ArgumentParser
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from diffpolicy.cli.output import say
from diffpolicy.config.settings import DataSettings
from diffpolicy.data.cache import housekeeping


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser("diffpolicy cache", description="List or clear the cache of decoded frames.")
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
