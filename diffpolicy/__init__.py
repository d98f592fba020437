"""Train Diffusion Policies on robot demonstrations, and run them.

    policy = diffpolicy.train(episodes, {"train.steps": 500}, run_dir="outputs/arm")
    action = policy.agent(seed=0).act(observation)

`data` is a dataset's path, or a list of episodes, each {key: array with time first}. `settings` have the command
line's names. A mistake raises `UserError`. The functions import what they need, so that importing this is quick.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffpolicy.utils.errors import UserError, file_errors_as_user_errors, import_extra, require

if TYPE_CHECKING:
    from diffpolicy.policy import Policy

__all__ = ["UserError", "advise", "evaluate", "improve", "inspect", "load", "train", "view"]

Data = str | Path | Sequence[Mapping[str, Any]]


@file_errors_as_user_errors()
def load(path: str | Path, device: str = "auto") -> Policy:
    """Load a run folder (its newest checkpoint), a checkpoint, a policy folder, or `hf://owner/name`."""
    from diffpolicy.policy.io.storage import load_policy

    return load_policy(path, device)


@file_errors_as_user_errors()
def train(
    data: Data | None = None,
    settings: Mapping[str, Any] | None = None,
    run_dir: str | Path | None = None,
    config_dir: str | Path | None = None,
) -> Policy:
    """Train as `train.py` does, and return what `load(run_dir)` would. `{"resume": run_dir}` continues a run."""
    from diffpolicy.config.compose import Overrides
    from diffpolicy.training import run
    from diffpolicy.utils.console import log

    settings, arrays = _split(data, settings)
    overrides = Overrides.from_dict(settings | ({"run_dir": run_dir} if run_dir else {}), config_dir)
    finished = run.train(replace(overrides, default_task="auto"), arrays)
    if finished.is_main:
        log.info(finished.summary)
    return load(finished.folder, finished.config.device)


@file_errors_as_user_errors()
def evaluate(
    checkpoint: str | Path, settings: Mapping[str, Any] | None = None, data: Data | None = None
) -> dict[str, Any]:
    """Evaluate as `eval.py` does, and return the results that it writes. With `data`, against those recordings."""
    from diffpolicy.config.compose import Overrides, eval_config
    from diffpolicy.evaluation import run

    settings, arrays = _split(data, settings)
    return run.evaluate(eval_config(Overrides.from_dict(settings | {"checkpoint": checkpoint})), arrays)


@file_errors_as_user_errors()
def improve(
    checkpoint: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    run_dir: str | Path | None = None,
    data: str | Path | None = None,
) -> Policy:
    """Improve a policy for `{"improve.episodes": N}` in its simulator, or from the rollouts recorded in `data`."""
    from diffpolicy.config.compose import Overrides
    from diffpolicy.improvement import run
    from diffpolicy.improvement.settings import improve_config
    from diffpolicy.utils.console import log

    settings, arrays = _split(data, settings)
    require(arrays is None, "improve reads rollouts from a folder. Give its path.")
    places = {key: value for key, value in {"checkpoint": checkpoint, "run_dir": run_dir}.items() if value}
    config = improve_config(Overrides.from_dict(settings | places))
    folder, summary = run.improve(config)
    log.info(summary)
    return load(folder, config.device)


@file_errors_as_user_errors()
def inspect(data: Data, *, all_episodes: bool = False) -> dict[str, Any]:
    """A dataset's keys, episodes and problems, as `inspect --json` prints them. `all_episodes` is `--all`."""
    from diffpolicy.inspection.report import make_report
    from diffpolicy.utils.console import silenced

    with silenced():  # a reader's warnings are among the problems
        return make_report(data, all_episodes).as_json()


@file_errors_as_user_errors()
def view(
    path: str | Path,
    *,
    data: str | Path | None = None,
    episodes: Sequence[int] | None = None,
    compare: str | Path | None = None,
    output: str | Path | None = None,
    device: str = "auto",
) -> None:
    """Show a run or a dataset in Rerun, or save it to `output`, as `diffpolicy view` does."""
    import_extra("rerun", "view")
    from diffpolicy.viewer import run

    run.view(path, data, episodes, compare, Path(output).expanduser() if output else None, device)


@file_errors_as_user_errors()
def advise(
    path: str | Path,
    trials: str | Path | None = None,
    *,
    successes: Sequence[int] | None = None,
    count: int = 10,
    output: str | Path | None = None,
) -> dict[str, Any]:
    """The `starts` and `phases` to record next, for a run or a dataset. `output` gets their pictures, as a PNG."""
    from diffpolicy.inspection import advice

    return advice.advise(path, trials, successes, count, Path(output).expanduser() if output else None)


def _split(data: Any, settings: Mapping[str, Any] | None) -> tuple[dict[str, Any], Any]:
    """A path goes among the settings, and arrays stay apart."""
    if not isinstance(settings, Mapping | None):
        raise UserError('Give the settings as a dict, such as {"train.steps": 500}.')
    settings = dict(settings or {})
    if data is None:
        data = settings.pop("data.path", None)
    return (settings | {"data.path": fspath(data)}, None) if isinstance(data, str | PathLike) else (settings, data)
