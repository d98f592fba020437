"""An improvement from start to finish. Round k is a function of the seed, k and checkpoint k - 1; 0 has the source."""

from contextlib import ExitStack, suppress
from pathlib import Path
from shutil import copyfile
from typing import Any, NamedTuple

import torch

from diffpolicy.config.compose import Overrides
from diffpolicy.config.settings import ImproveConfig
from diffpolicy.config.stored import IMPROVEMENT, read_config, write_config
from diffpolicy.data import fingerprints
from diffpolicy.data.outcomes import CANDIDATE
from diffpolicy.improvement.improver import Improver
from diffpolicy.improvement.plot import draw_progress
from diffpolicy.improvement.robot import FromRobot
from diffpolicy.improvement.settings import saved_form
from diffpolicy.improvement.simulator import InSimulator
from diffpolicy.policy.io.storage import find_policy, load_policy
from diffpolicy.training import run_folder
from diffpolicy.training.batches import Purpose, generator_for
from diffpolicy.training.checkpoints import FORMAT_VERSION, POLICY_FILES, Checkpoints, newest_intact, step_name
from diffpolicy.training.interrupts import raised_interrupts
from diffpolicy.training.loggers import Logger
from diffpolicy.training.metrics import MetricsLog
from diffpolicy.training.trainer import isolated_from_caller
from diffpolicy.utils.commands import command_line
from diffpolicy.utils.console import log, progress
from diffpolicy.utils.device import choose_device
from diffpolicy.utils.errors import memory_errors_as_user_errors
from diffpolicy.utils.files import check_version, read_json, write_json

RESULT, RESULT_VERSION = "improvement.json", 2
FILES = (*POLICY_FILES, "state/experience.safetensors", "state/learner.safetensors")
Teacher = InSimulator | FromRobot


class Improvement(NamedTuple):
    folder: Path
    summary: str
    """What the run made, or how to resume it."""


@memory_errors_as_user_errors("Lower eval.n_envs, or use fewer episodes.")
def improve(config: ImproveConfig) -> Improvement:
    """Begin or resume."""
    with isolated_from_caller(), ExitStack() as held:
        run_dir, checkpoint = config.run_dir, None
        if run_dir and config.resume:
            held.enter_context(run_folder.locked(run_dir))
            if (run_dir / RESULT).exists():
                return Improvement(
                    run_dir, f"{run_dir} is finished. To go further, improve it again: checkpoint={run_dir}"
                )
            checkpoint = newest_intact(run_dir, FILES)
        elif run_dir:
            run_folder.check_unused(run_dir)
        source = checkpoint / "policy" if checkpoint else find_policy(str(config.checkpoint))
        device = str(choose_device(config.device))  # and not the one that is quickest for a single robot
        improver, step, notes = _restore(source, device, resumes=bool(checkpoint))
        settings = _settings_of(source)
        config = _with_earlier_demonstrations(config, settings)
        teacher: Teacher = (
            InSimulator(config, improver.policy, settings, notes.get("corrections", ()))
            if config.improve.episodes
            else FromRobot(config, improver, settings, {} if step else notes)
        )

        if not (run_dir and config.resume):
            run_dir = held.enter_context(run_folder.claimed(run_dir, "improved", Overrides()))
            _adopt(run_dir, source, settings | {IMPROVEMENT: saved_form(config, source)})
        log.info(f"Run       {run_dir}" + f", resumed after round {step}" * bool(checkpoint) + "\n")
        facts = {"Improved from": config.checkpoint, "With": config.data.path or "success and score in a simulator"}
        checkpoints = Checkpoints(run_dir, keep_last=2, keep_best=1, facts=facts)
        checkpoints.rename_damaged_after(step if checkpoint else -1)
        try:
            with raised_interrupts():
                if not checkpoint:
                    notes = teacher.start(improver.policy, notes)
                    _save(checkpoints, 0, improver, notes)
                return Improvement(run_dir, _run_rounds(config, teacher, improver, checkpoints, step, notes))
        except (KeyboardInterrupt, Exception):
            with suppress(OSError):  # the output may be on the disk that is full
                log.info(_how_to_resume(run_dir))
            raise


def _run_rounds(
    config: ImproveConfig,
    teacher: Teacher,
    improver: Improver,
    checkpoints: Checkpoints,
    done: int,
    notes: dict[str, Any],
) -> str:
    """Returns the summary."""
    run_dir, last = checkpoints.run_dir, min(teacher.rounds, config.improve.stop_at or teacher.rounds)
    metrics = MetricsLog(run_dir, done, Logger(run_dir, "", done, {}))
    with progress("Improving", teacher.rounds, done) as advance:
        for number in range(done + 1, last + 1):
            torch.default_generator.manual_seed(generator_for(config.seed, Purpose.STEP, number).initial_seed())
            metrics.add({"step": number, **teacher.run_round(number, improver, notes)})
            metrics.sync()
            _save(checkpoints, number, improver, notes)
            if config.improve.episodes:
                draw_progress(metrics, {})
            advance(note=f"round {number}")
    if max(last, done) < teacher.rounds:
        return _how_to_resume(run_dir)
    result = notes["result"] if done > teacher.rounds else teacher.judge(improver.policy, notes)
    if config.improve.episodes and result["kept_source"] and done <= teacher.rounds:
        source = load_policy(run_dir / "checkpoints" / step_name(0), str(improver.policy.device))
        _save(
            checkpoints,
            teacher.rounds + 1,
            Improver(source, improver.experience, improver.trials),
            notes | {"result": result},
        )
    curves = f"Curves    {draw_progress(metrics, result)}\n" if config.improve.episodes else ""
    candidate = f"Candidate {checkpoints.newest()}/{CANDIDATE}\n" if improver.candidate else ""
    write_json(run_dir / RESULT, {"format_version": RESULT_VERSION, **result})
    return f"{curves}{candidate}Checkpoint {checkpoints.newest()}"


def _restore(policy_folder: Path, device: str, resumes: bool) -> tuple[Improver, int, dict[str, Any]]:
    """The improver, its round and its notes. A source that was itself improved brings its experience along."""
    state = policy_folder.resolve().parent / "state"
    if not (state / "experience.safetensors").exists():
        return Improver(load_policy(policy_folder, device)), 0, {}
    stored = read_json(state / "progress.json")
    check_version(state / "progress.json", stored.get("format_version"), FORMAT_VERSION)
    policy = load_policy(state.with_name("policy"), device)  # even if its candidate was named
    improver = Improver.restore(policy, state, has_learner=resumes and stored["has_learner"])
    if state.with_name(CANDIDATE).exists():
        improver.candidate = load_policy(state.with_name(CANDIDATE), device)
    return improver, stored["step"] * resumes, stored["notes"]


def _save(checkpoints: Checkpoints, step: int, improver: Improver, notes: dict[str, Any]) -> None:
    stored = {"step": step, "has_learner": bool(improver.learner), "notes": notes}
    checkpoints.save(step, improver.policy, improver.state_dicts(), stored, improver.candidate)
    checkpoints.prune({0: 1})  # the source stays


def _settings_of(policy_folder: Path) -> dict[str, Any]:
    """Those that trained a policy, if it is still in its run."""
    run_dir = fingerprints.run_of(policy_folder)
    return read_config(run_dir) if (run_dir / "config.yaml").exists() else {}


def _with_earlier_demonstrations(config: ImproveConfig, settings: dict[str, Any]) -> ImproveConfig:
    """Those of the source's round. Without them, retraining would give way to a critic and lose its trials."""
    path = config.improve.demonstrations or settings.get(IMPROVEMENT, {}).get("improve", {}).get("demonstrations")
    return config.model_copy(update={"improve": config.improve.model_copy(update={"demonstrations": path})})


def _adopt(run_dir: Path, source: Path, settings: dict[str, Any]) -> None:
    """The new run knows its source's demonstrations, and which of them were held out."""
    if fingerprints.read_split(source):
        copyfile(fingerprints.run_of(source) / fingerprints.FILE, run_dir / fingerprints.FILE)
    write_config(run_dir, {"data": {}} | settings)


def _how_to_resume(run_dir: Path) -> str:
    return f"\nStopped before the policy was judged. To continue:\n  {command_line('improve', resume=run_dir)}"
