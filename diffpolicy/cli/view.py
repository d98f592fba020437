"""`diffpolicy view`"""

from argparse import ArgumentParser
from collections.abc import Sequence

import diffpolicy
from diffpolicy.cli.output import say


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(
        "diffpolicy view", description="Scrub through episodes in Rerun, with what a policy looks at and plans."
    )
    add = parser.add_argument
    add("path", metavar="PATH", help="a run folder, a checkpoint or a policy folder; or a dataset alone")
    add("--data", metavar="PATH", help="recorded trials or another dataset, in place of the run's own")
    add("--episodes", type=int, nargs="+", metavar="N", help="default: three, the held-out or failed ones first")
    add("--compare", metavar="OTHER", help="a second policy, whose plans are laid over the first's")
    add("--output", metavar="FILE.rrd", help="save it there, and open no window")
    add("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best present)")
    options = parser.parse_args(arguments)
    diffpolicy.view(**vars(options))
    if options.output:
        say(f"Saved     {options.output}  Open it with `rerun`, of the same version.", style="bold")
