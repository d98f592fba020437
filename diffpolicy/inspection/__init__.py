"""What a dataset holds and what is wrong with it, for the terminal, as JSON or as a page. Imports no torch."""

from pathlib import Path
from typing import Any

from diffpolicy.data.arrays import Episodes
from diffpolicy.inspection.report import make_report
from diffpolicy.utils.console import silenced


def inspect(data: str | Path | Episodes, *, all_episodes: bool = False) -> dict[str, Any]:
    """The keys, episodes and problems of a dataset or a list of episodes, as `inspect --json` prints them.

    Videos and large datasets are sampled unless `all_episodes` is set. Raises `UserError` if the data does not open.
    """
    with silenced():  # a reader's warnings are among the problems
        return make_report(data, all_episodes).as_json()
