"""`diffpolicy inspect`"""

import json
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from diffpolicy.cli import inspect_report
from diffpolicy.cli.output import say
from diffpolicy.data.formats import open_source
from diffpolicy.evaluation.sequential import sequential_test
from diffpolicy.inspection import page
from diffpolicy.inspection.report import make_report
from diffpolicy.inspection.trials import compare, read_trials
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import write_text
from diffpolicy.utils.text import printable

NO_DATASET: dict[str, object] = {
    "format": None,
    "episodes": 0,
    "frames": 0,
    "keys": {},
    "topics": [],
    "actions": [],
    "episode_table": [],
    "exclude": [],
    "trials": None,
}


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(
        "diffpolicy inspect", description="Describe a dataset, its problems, and how to train on it."
    )
    parser.add_argument("path", metavar="PATH", help="a dataset in any supported format, or hf://owner/name")
    parser.add_argument("--json", action="store_true", help="print the report as JSON alone")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots and camera frames")
    parser.add_argument("--all", action="store_true", help="check every episode and whole videos, not a sample")
    trials = parser.add_argument_group("recorded trials", "lerobot-rollout records no outcomes, so they can be given.")
    trials.add_argument("--successes", type=int, nargs="*", metavar="N", help="the episodes that succeeded")
    trials.add_argument("--compare", metavar="OTHER", help="another dataset, to compare success rates with")
    trials.add_argument("--compare-successes", type=int, nargs="*", metavar="N", help="those that succeeded in OTHER")
    options = parser.parse_args(arguments)
    if target := options.html and options.html.expanduser():
        page.check_target(target)

    stdout = sys.stdout
    with redirect_stdout(sys.stderr if options.json else stdout):
        try:
            report = make_report(options.path, options.all, options.successes)
            other = options.compare and read_trials(open_source(options.compare), options.compare_successes)
            difference = compare(report.trials, other) if options.compare else None
        except (UserError, OSError) as error:
            if options.json:
                print(json.dumps(NO_DATASET | {"problems": [str(error)]}, indent=2), file=stdout)
            raise
        by_pair = report.trials and other and sequential_test(report.trials.successes, other.successes)
        if options.json:
            comparison = {"comparison": asdict(difference)} if difference else {}
            comparison |= {"sequential": asdict(by_pair) | {"better": by_pair.better}} if by_pair else {}
            print(json.dumps(report.as_json() | comparison, indent=2), file=stdout)
        else:
            inspect_report.show(report)
        if difference and other and by_pair:
            say(f"\nSecond    {printable(options.compare)}: {other.facts()['Success']}")
            say(f"Compared  first minus second, for a fixed number of trials: {difference.describe('+.1%')}")
            say(f"By pair   {by_pair.describe()}", style="bold")
        if target:
            write_text(target, page.render(report))
            say(f"\nPage      {printable(str(target))}")
    require(not report.error, report.error)
