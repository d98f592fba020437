"""Train and score policies in simulators, and write the table. The rows are in benchmark_suite/rows.yaml.

    python scripts/suite.py --datasets DIR                     # every row, on test seeds
    python scripts/suite.py --datasets DIR --quick
    python scripts/suite.py --datasets DIR --quick --set train.steps=1000 --output outputs/short --compare outputs/suite
    python scripts/suite.py metaworld_cloud --tasks disassemble-v3 --development
    python scripts/suite.py --table                            # only the table, of whatever has finished

Training has no rollouts, and its last checkpoint is scored. Finished jobs are kept, and an interrupted one resumes.
"""

import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

from benchmark_suite.jobs import Job, jobs_of, unfinished
from benchmark_suite.rows import DATASETS, DEVELOPMENT_SEED, FAMILIES, ROWS, SETS, TEST_SEED, RowSet
from benchmark_suite.scheduler import run_jobs
from benchmark_suite.table import read_results, table
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import UserError, require, suggest
from diffpolicy.utils.files import write_text
from diffpolicy.utils.parallel import THREADS

MANUAL = Path(__file__).parents[1] / "docs/benchmarks.md"
START, END = "<!-- start of the table that scripts/suite.py --manual writes -->\n", "<!-- end of the table -->\n"


def parse(arguments: Sequence[str]) -> Namespace:
    names = {family: [name for name, row in ROWS.items() if row.family == family] for family in FAMILIES}
    listing = [
        fill(f"{key}: {', '.join(rows)}", subsequent_indent="  ") for key, rows in (names | {"sets": [*SETS]}).items()
    ]
    parser = ArgumentParser(description=__doc__, epilog="\n".join(listing), formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help="rows or sets, as listed below (default: all whose data is there)")
    parser.add_argument("--family", nargs="+", default=[], choices=FAMILIES, help="every row of these")
    parser.add_argument("--quick", action="store_true", help="the set quick, on development seeds")
    parser.add_argument("--datasets", type=Path, default=Path("data"), metavar="DIR", help="a folder to find them in")
    for name, usual in DATASETS.items():
        parser.add_argument(_option(name), type=Path, metavar="PATH", help=f"default: {' or '.join(usual)} in DIR")
    parser.add_argument("--seeds", type=int, nargs="+", help="of training (default: 0 to 2 at most, by the row)")
    parser.add_argument("--tasks", nargs="+", help="of Meta-World (default: the five very hard)")
    parser.add_argument("--development", action="store_true", help="score on development seeds, not on test seeds")
    parser.add_argument("--episodes", type=int, help="to score on (default: by the row)")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further settings for training")
    parser.add_argument("--jobs", type=int, default=THREADS, help="at once, a thread each (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=Path("outputs/suite"), metavar="DIR")
    parser.add_argument("--compare", type=Path, metavar="DIR", help="another output folder, episode by episode")
    parser.add_argument("--table", action="store_true", help="run nothing")
    parser.add_argument(
        "--manual", type=Path, nargs="?", const=MANUAL, metavar="PAGE", help="write these rows to the manual"
    )
    options = parser.parse_args(arguments)
    options.rows += ["quick"] * options.quick
    options.development |= options.quick
    for name in options.rows:
        require(name in ROWS or name in SETS, f"There is no row named {name}. {suggest(name, [*ROWS, *SETS])}")
    require(options.episodes is None or options.episodes > 0, "--episodes must be 1 or more.")
    require(options.jobs > 0, "--jobs must be 1 or more.")
    require(
        not options.compare or options.compare.is_dir(), f"--compare needs an output folder, not {options.compare}."
    )
    if options.manual:
        require(not (options.development or options.set), "--manual reports test seeds and the rows' own settings.")
        page = options.manual.read_text(encoding="utf-8") if options.manual.is_file() else ""
        require(END in page.partition(START)[2], f"{options.manual} needs these two lines:\n{START}{END}")
    for name, usual in DATASETS.items():
        found = (
            path for each in usual for depth in ("", "*/") for path in options.datasets.expanduser().glob(depth + each)
        )
        vars(options)[name] = vars(options)[name] or next(found, None)
    return options


def _option(dataset: str) -> str:
    return f"--{dataset.replace('_', '-')}"


def chosen_jobs(options: Namespace) -> list[Job]:
    """Whatever can be refused is, before the first job starts."""
    names = [*options.rows, *(name for name, row in ROWS.items() if row.family in options.family)]
    jobs: dict[Path, Job] = {}
    for chosen in [SETS.get(name) or RowSet(rows=[name]) for name in names or ROWS]:
        for name in chosen.rows:
            if dataset := ROWS[ROWS[name].policy or name].dataset:
                path = vars(options)[dataset]
                if not (path or names):
                    log.warning(f"Leaving out {name}, which needs {_option(dataset)} PATH.")
                    continue
                require(path, f"The row {name} needs {_option(dataset)} PATH, or --datasets DIR.")
                require(path.expanduser().exists(), f"{path} does not exist. Check {_option(dataset)}.")
            for job in jobs_of(name, options.seeds or chosen.seeds, options.tasks or chosen.tasks, options):
                jobs.setdefault(job.folder, job)
    return list(jobs.values())


def write_table(options: Namespace) -> str:
    kind, first = ("Development", DEVELOPMENT_SEED) if options.development else ("Test", TEST_SEED)
    text = table(read_results(options.output, first), options.compare and read_results(options.compare, first))
    text += f"\n{kind} seeds, from {first}. Figures are means over the training seeds.\n"
    write_text(options.output / ("development.md" if options.development else "results.md"), text)
    return text


def write_manual(jobs: Sequence[Job], output: Path, page: Path) -> None:
    """Only of `jobs`, whose settings have been checked against today's."""
    results = read_results(output, TEST_SEED, only={job.folder for job in jobs})
    require(results, f"{output} has no results of these rows on test seeds. Leave out --table to run them.")
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    write_text(page, f"{before}{START}\n{table(results)}\n{END}{rest.partition(END)[2]}")


def main(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    jobs = chosen_jobs(options) if options.manual or not options.table else []
    left = unfinished(jobs)
    failed = run_jobs([] if options.table else left, options.jobs, lambda: write_table(options))
    print(f"\n{write_table(options)}")
    require(not failed, f"These failed: {', '.join(str(job.folder) for job in failed)}. Repeat the command to retry.")
    if options.manual:
        write_manual(jobs, options.output, options.manual)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except UserError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Repeat the command to go on.")
