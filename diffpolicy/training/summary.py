"""What a run says of itself: before its first step, at its end, and on its model card."""

from datetime import timedelta

import torch

from diffpolicy.data.arrays import Episodes
from diffpolicy.data.dataset import Dataset
from diffpolicy.evaluation.report import Report
from diffpolicy.policy import Policy
from diffpolicy.policy.io.model_card import Facts
from diffpolicy.training.checkpoints import Checkpoints, step_name
from diffpolicy.training.forgetting import describe_forgetting
from diffpolicy.training.run_config import saved_form
from diffpolicy.training.trainer import Trainer
from diffpolicy.utils.commands import command_line
from diffpolicy.utils.console import log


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
        lines.append(describe_forgetting(trainer.ema.policy, trainer.config.init_from))
    if report:
        lines += [report.describe(), *(f"Video     {video}" for video in report.videos)]
    if (image := run_dir / "offline" / step_name(state.step) / "report.png").exists():
        lines.append(f"Report    {image}")
    return "\n".join([*lines, f"Curves    {run_dir / 'curves.png'}", f"Checkpoint {checkpoints.newest()}"])
