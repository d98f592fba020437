"""The contents of rows.yaml."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, PositiveInt

TEST_SEED, DEVELOPMENT_SEED = 100_000, 200_000
INHERITED = ("family", "tasks", "seeds", "episodes", "development_episodes")


class Replay(BaseModel, extra="forbid"):
    nearest: str | None = None
    """The key of the true state, by whose first value a demonstration is chosen. None: they take turns."""
    weights: list[float] | None = None
    """Of that key's first columns in the distance; the others do not count. None: all count alike."""
    first: PositiveInt | None = None
    """How many of the demonstrations are used. None: all."""


class Row(BaseModel, extra="forbid"):
    """`train`, `improve` and `evaluate` are the settings of those commands, with spaces between them."""

    title: str
    family: str
    dataset: str | None = None
    """Without one, scripted demonstrations are recorded."""
    train: str = ""
    policy: str | None = None
    """The row whose training this one shares. It also gives the defaults of the `INHERITED` fields."""
    init_from: str | None = None
    """The row whose policy this one fine-tunes."""
    improve: str = ""
    evaluate: str = ""
    replay: Replay | None = None
    """Nothing is trained: `train` only says what the data and the simulator are."""
    baseline: str | None = None
    """The replay row that is run with this one, and shown beside it."""
    tasks: list[str] = []
    """Of Meta-World, with a policy for each."""
    task_setting: str = "env.kwargs.task"
    seeds: PositiveInt = 1
    """How many training seeds, from 0."""
    episodes: PositiveInt = 50
    development_episodes: PositiveInt = 50
    published: str = ""


class RowSet(BaseModel, extra="forbid"):
    rows: list[str]
    seeds: list[int] | None = None
    tasks: list[str] | None = None


def _rows(entries: dict[str, dict[str, Any]]) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for name, entry in entries.items():
        inherited = rows[entry["policy"]].model_dump(include=set(INHERITED)) if "policy" in entry else {}
        rows[name] = Row(**inherited | entry)
    return rows


_content = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
DATASETS: dict[str, list[str]] = _content["datasets"]
SETS = {name: RowSet(**entry) for name, entry in _content["sets"].items()}
ROWS = _rows(_content["rows"])
FAMILIES = list(dict.fromkeys(row.family for row in ROWS.values()))
