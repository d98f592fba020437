"""`diffpolicy download`"""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from diffpolicy.cli.output import say
from diffpolicy.data.io.download import PUSHT_MEMBER, PUSHT_URL, download_dataset
from diffpolicy.utils.commands import command_line


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser("diffpolicy download", description="Fetch a published dataset.")
    parser.add_argument("dataset", choices=["pusht"], help="pusht: 206 human demonstrations (Chi et al., 2023)")
    parser.add_argument("--output", type=Path, default="data", help="the folder to unpack into (default: %(default)s)")
    parser.add_argument("--url", default=PUSHT_URL, help="a mirror of the official archive")
    options = parser.parse_args(arguments)
    path = download_dataset(options.url, PUSHT_MEMBER, options.output.expanduser())
    say(f"The dataset is in {path}. To train on it:\n  {command_line('train', **{'data.path': path})}")
