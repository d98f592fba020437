"""What a run says of itself: before its first step, on its model card, and at its end, with what to try next."""

from datetime import timedelta
from pathlib import Path
from shlex import quote

import torch

from diffpolicy.config.settings import OfflineDataSettings, TrainConfig
from diffpolicy.data.arrays import Episodes
from diffpolicy.data.dataset import Dataset
from diffpolicy.evaluation.offline import action_errors
from diffpolicy.evaluation.recordings import open_recordings
from diffpolicy.evaluation.report import Report
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import check_readable, windows_for
from diffpolicy.policy.io.model_card import Facts
from diffpolicy.policy.io.storage import find_policy, load_policy
from diffpolicy.training.checkpoints import Checkpoints, step_name
from diffpolicy.training.metrics import read_metrics
from diffpolicy.training.run_config import saved_form
from diffpolicy.training.trainer import Trainer
from diffpolicy.utils.commands import command_line
from diffpolicy.utils.console import log, silenced
from diffpolicy.utils.errors import UserError
from diffpolicy.utils.files import read_json

OVERFITTED, IMPROVING = 1.1, 0.97  # the last held-out error, over the least one before it


def describe_inputs(policy: Policy, dataset: Dataset, device: torch.device) -> None:
    spec = policy.spec
    shapes = {key: list(shape) or f"({spec.observations[key]['name']})" for key, shape in spec.obs_shapes.items()}
    log.info("Observes  " + ", ".join(f"{key} {shape}" for key, shape in shapes.items()))
    if spec.labels:
        log.info(f"Labels    {', '.join(spec.labels)}: in training only")
    log.info(f"Acts      {', '.join(dataset.action_keys)} [{spec.action_dim}]")
    for warning in (
        *(warning for modality in spec.modalities.values() for warning in modality.warnings(device.type == "cpu")),
        *(warning for objective in policy.objectives.values() for warning in objective.warnings(spec)),
    ):
        log.warning(warning)


def describe_policy(policy: Policy, dtype: torch.dtype) -> None:
    spec, millions = policy.spec, sum(p.numel() for p in policy.parameters()) / 1e6
    parts = [name for name in policy.objectives if not name.startswith("objective_")]
    parts += [each["name"] for each in spec.objectives.values() if each]
    parts += [spec.encoder["name"]] * bool(policy.encoder.camera_encoders)
    parts += [spec.denoiser["name"], spec.process["name"]]
    threads = f" ({torch.get_num_threads()} threads)" if policy.device.type == "cpu" else ""
    precision = str(dtype).removeprefix("torch.")
    if dtype is torch.float32 and any(getattr(each, "in_bfloat16", False) for each in policy.encoder.camera_encoders):
        precision += " with bfloat16 convolutions"
    log.info(f"Policy    {', '.join(parts)}: {millions:.2f}M parameters, {precision} on {policy.device}{threads}")
    if transforms := [transform["name"] for transform in spec.transforms.values() if transform]:
        log.info(f"Applies   {', '.join(transforms)}")


def card_facts(trainer: Trainer) -> Facts:
    settings = saved_form(trainer.config)
    data = settings["data"]
    return {
        "Dataset": data["path"] or ("built-in demonstrations by a scripted expert" if data["demos"] else "arrays"),
        "Further datasets": data["more_paths"] or None,
        "Episodes": len(trainer.windows.episodes),
        "Frames": len(trainer.windows.actions),
        "Fine-tuned from": settings["init_from"],
        "Seed": settings["seed"],
    }


def how_to_resume(checkpoints: Checkpoints, arrays: Episodes | None) -> str:
    run_dir = checkpoints.run_dir
    in_python = f"diffpolicy.train(episodes, {{'resume': {str(run_dir)!r}}})"
    command = command_line("train", resume=run_dir) if arrays is None else in_python
    return f"\nStopped. Saved: {checkpoints.newest() or 'no checkpoint yet'}\nTo continue:\n  {command}"


def final_summary(trainer: Trainer, checkpoints: Checkpoints, report: Report | None) -> str:
    run_dir, state = checkpoints.run_dir, trainer.state
    lines = [f"\nTrained {state.step} steps in {timedelta(seconds=round(state.seconds))}."]
    if trainer.config.init_from and trainer.distributed.is_main:
        lines.append(_describe_forgetting(trainer.ema.policy, trainer.config.init_from))
    if report:
        lines += [report.describe(), *(f"Video     {video}" for video in report.videos)]
    if (image := run_dir / "offline" / step_name(state.step) / "report.png").exists():
        lines.append(f"Report    {image}")
    return "\n".join([*lines, f"Curves    {run_dir / 'curves.png'}", f"Checkpoint {checkpoints.newest()}"])


def _describe_forgetting(policy: Policy, init_from: str) -> str:
    """Both policies' errors on the episodes that the source's run held out."""
    try:
        with silenced():
            folder = find_policy(init_from)
            source = load_policy(folder, str(policy.device), policy={"n_action_steps": policy.n_action_steps})
            dataset, episodes = open_recordings(OfflineDataSettings(), None, folder, source)
            check_readable(policy.spec, dataset)
            before, after = (
                action_errors(each, dataset, windows_for(each, dataset, episodes, dataset.cache_dir, with_labels=False))
                for each in (source, policy)
            )
    except (UserError, OSError):
        return f"Old data  that of {init_from} is not at hand, so what was forgotten is not measured"
    return f"Old data  action_error {before['action_error']:.3g} before fine-tuning, {after['action_error']:.3g} now"


def next_steps(run_dir: Path, config: TrainConfig) -> dict[str, str]:
    """What to try, going by what the run measured: each idea, with the command or the line of Python for it."""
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
