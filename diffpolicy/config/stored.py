"""A run's `config.yaml`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from diffpolicy.config.migrations import migrate_run_config
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import check_version, write_text

FORMAT_VERSION = 4
IMPROVEMENT = "improvement"
"""The section that `improve` adds to the settings of its source's run."""


def write_config(run_dir: Path, config: Mapping[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION, **config}
    write_text(run_dir / "config.yaml", yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def is_improvement(run_dir: str | Path) -> bool:
    run_dir = Path(run_dir).expanduser()
    return (run_dir / "config.yaml").is_file() and IMPROVEMENT in read_config(run_dir)


def read_config(run_dir: Path) -> dict[str, Any]:
    path = run_dir / "config.yaml"
    require(
        path.is_file(),
        f"{run_dir} is not a run folder: it has no config.yaml. Give the folder above checkpoints/.",
    )
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    version: Any = config.pop("format_version", None) if isinstance(config, dict) else None
    check_version(path, version, FORMAT_VERSION)
    return migrate_run_config(config, version)
