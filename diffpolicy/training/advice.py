"""What to try after a run, going by what it measured."""

from pathlib import Path
from shlex import quote

from diffpolicy.config.settings import TrainConfig
from diffpolicy.training.checkpoints import step_name
from diffpolicy.training.metrics import read_metrics
from diffpolicy.utils.commands import command_line
from diffpolicy.utils.files import read_json

OVERFITTED, IMPROVING = 1.1, 0.97  # the last held-out error, over the least one before it


def next_steps(run_dir: Path, config: TrainConfig) -> dict[str, str]:
    """Each idea, with the command or the line of Python for it."""
    longer = {"Train for longer": command_line("train", resume=run_dir, **{"train.steps": 2 * config.train.steps})}
    own_data = {"Train on your own data": command_line("train", **{"data.path": "PATH"})}
    if config.env:
        score = {"Score it on the 500 test episodes": command_line("eval", checkpoint=run_dir)}
        return score | longer | (_in_python(run_dir) if config.data.path else own_data)

    errors = {int(each["step"]): each["action_error"] for each in read_metrics(run_dir) if "action_error" in each}
    last = errors.pop(config.train.steps, None)
    if last is None:
        return {"Score it on other episodes": command_line("eval", checkpoint=run_dir, **{"data.path": "PATH"})}
    ideas, best = {}, min(errors, key=errors.__getitem__, default=None)
    if best and last > OVERFITTED * errors[best] and (earlier := run_dir / "checkpoints" / step_name(best)).exists():
        ideas[f"It overfitted, so judge step {best} instead"] = command_line("eval", checkpoint=earlier)
    elif best and last < IMPROVING * errors[best]:
        ideas |= longer
    path = run_dir / "offline" / step_name(config.train.steps) / "offline.json"
    report = read_json(path) if path.exists() else {}
    parts = (report, *report.get("by_task", {}).values())
    names = {finding["name"] for each in parts for finding in each.get("findings", ())}
    if "findings" not in report or names - {"unproven"}:
        inspect = f"{command_line('inspect')} {quote(config.data.path or 'PATH')} --all"
        first = longer if "undertrained" in names else {"Look for bad episodes": inspect}
        if "few_demonstrations" in names:
            first["See what to record next"] = f"{command_line('advise')} {quote(str(run_dir))}"
        return first | ideas | {"Watch its plans": f"{command_line('view')} {quote(str(run_dir))}"}
    return ideas | {
        "Serve it to a robot": f"{command_line('serve')} {quote(str(run_dir))}",
        "Export it to ONNX": f"{command_line('export')} {quote(str(run_dir))}",
        **_in_python(run_dir),
    }


def _in_python(run_dir: Path) -> dict[str, str]:
    return {"Use it from Python": f"diffpolicy.load({str(run_dir)!r}).agent().act(observation)"}
