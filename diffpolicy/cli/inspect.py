"""`diffpolicy inspect`"""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from textwrap import fill

from diffpolicy.cli.help import new_parser
from diffpolicy.cli.output import say, say_table
from diffpolicy.inspection import page
from diffpolicy.inspection.episodes import LEGEND, shortlist
from diffpolicy.inspection.report import Report, action_table, episode_table, key_table, make_report, overview
from diffpolicy.inspection.sampling import open_data
from diffpolicy.inspection.trials import compare, read_trials, sequential_test
from diffpolicy.utils.console import console
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import write_text
from diffpolicy.utils.text import MAX_LISTED, counted, printable

NO_DATASET: dict[str, object] = {"format": None, "episodes": 0, "frames": 0, "keys": {}, "trials": None}
NO_DATASET |= {name: [] for name in ("topics", "actions", "episode_table", "exclude")}
TOPIC_HEADINGS = ("Topic", "Type", "Messages", "Hz", "Proposed as")
MAX_TEXT_LENGTH = 200


def run_inspect(arguments: Sequence[str]) -> None:
    parser = new_parser("inspect")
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
            other = options.compare and read_trials(open_data(options.compare), options.compare_successes)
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
            _show(report)
        if difference and other and by_pair:
            say(f"\nSecond    {printable(options.compare)}: {other.facts()['Success']}")
            say(f"Compared  first minus second, for a fixed number of trials: {difference.describe('+.1%')}")
            say(f"By pair   {by_pair.describe()}", style="bold")
        if target:
            write_text(target, page.render(report))
            say(f"\nPage      {printable(str(target))}")
    require(not report.error, report.error)


def _show(report: Report) -> None:
    scan, problems = report.scan, report.problems
    for name, fact in ({"Dataset": report.title} | overview(report)).items():
        say(printable(f"{name:<10}{fact}"))

    if topics := scan.source.topics:
        cells = [(t.topic, t.type, f"{t.messages:,}", f"{t.rate:g}" if t.rate else "-", t.use) for t in topics]
        say_table([TOPIC_HEADINGS, *cells], ["dim" * topic.use.startswith("no") for topic in topics], numbers=(2, 3))
    keys = key_table(scan)
    say_table(keys, ["dim" * use.startswith("no") for *_, use in keys[1:]])
    actions, note = action_table(report.actions)
    if actions[1:]:
        say_table(actions, numbers=(3, 4, 5))
        say(note, style="dim")
    rows, selection = shortlist(report.episodes)
    if selection:
        say(f"\n{selection} --json lists every episode.")
    if rows:
        styles = ["red" if row.excluded else "yellow" * (max(row.extents) >= 1) for row in rows]
        say_table(episode_table(rows), styles, numbers=(1, 2, 3, 4))
        say(LEGEND, style="dim")

    for key, counts in scan.texts.items():
        say(f"\nTexts in {printable(key)}", style="bold")
        for text, count in counts.most_common(MAX_LISTED):
            shown = text[:MAX_TEXT_LENGTH] + "..." * (len(text) > MAX_TEXT_LENGTH)
            say(f"  {printable(shown)}  ({counted(count, 'episode')})")

    say(f"\n{counted(len(problems), 'problem') if problems else 'No problems found'}", style="bold")
    for problem in problems:
        line = "  - " + printable(problem.replace("\n", " "))
        if console.is_terminal:
            line = fill(line, console.width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
        say(line)

    for caption, command in report.commands.items():
        say(f"\n{caption}", style="bold")
        say(f"  {command}")
