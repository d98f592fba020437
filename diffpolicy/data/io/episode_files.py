"""Datasets that are spread over many files."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from diffpolicy.data.problems import Problem, Result, attempt
from diffpolicy.utils.parallel import in_parallel

NUMBERED = re.compile(r"episode_?0*(\d+)")


def natural_order(name: object) -> list[str]:
    """Sorts demo_2 before demo_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(name))]


def holds_other_format(folder: Path, *patterns: str) -> bool:
    """Beside a whole dataset, loose files hold statistics or the raw recordings."""
    return any(any(folder.glob(pattern)) for pattern in ("meta/info.json", "*/meta", "*.zarr", "*.zarr.zip", *patterns))


def open_all(title: str, open_file: Callable[[Path], Result], paths: Sequence[Path]) -> dict[Path, Result | Problem]:
    return dict(zip(paths, in_parallel(title, partial(attempt, open_file), paths), strict=True))


def episode_labels(folder: Path, files: Sequence[Path]) -> dict[Path, str]:
    """`episode_7` is labelled 7 if all names go like that."""
    labels = {file: match[1] for file in files if (match := NUMBERED.fullmatch(file.stem))}
    if len(set(labels.values())) == len(files):
        return labels
    return {file: (file if file.is_dir() else file.with_suffix("")).relative_to(folder).as_posix() for file in files}
