"""`diffpolicy advise`"""

from argparse import ArgumentParser
from collections.abc import Sequence

import diffpolicy
from diffpolicy.cli.output import say


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser("diffpolicy advise", description="Show which demonstrations to record next.")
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
