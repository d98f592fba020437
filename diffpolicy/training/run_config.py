"""The settings of a new run, or of a resumed one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from secrets import token_hex
from typing import Any

import torch

from diffpolicy.config.compose import Overrides
from diffpolicy.config.design import PolicyDesign
from diffpolicy.config.hydra_context import GROUPS, option_names
from diffpolicy.config.settings import TrainConfig, flatten
from diffpolicy.config.stored import is_improvement, read_config
from diffpolicy.data.fingerprints import run_of
from diffpolicy.envs.pusht.demos import is_pusht
from diffpolicy.policy.io import storage
from diffpolicy.policy.size_limit import SizeLimit
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.registry import AUTO, DENOISERS, ENVS, PROCESSES, validate
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import absolute

FREE_ON_RESUME = (
    *("train.steps", "train.stop_at", "train.log_every", "train.accumulation", "train.precision", "train.compile"),
    *("eval.", "checkpoint.", "logger", "device"),
    *("data.path", "data.more_paths", "data.cache_dir", "data.workers"),
)
DETECTED_KEYS = ("data.obs_keys", "data.action_keys")
FOR_SAMPLING = (
    "policy.n_action_steps",
    "policy.bounded",
    "continuity.steps",
    "continuity.smoothing",
    "process.inference_steps",
    "process.noise_scale",
)
PUSHT_PRESETS, PUSHT_TASKS = ("best", "few_demos", "paper"), ("pusht_state", "pusht_keypoints", "pusht_image")
INHERITED = set(PolicyDesign.model_fields) - {"env"}
HOW_DATA_IS_READ = (
    *("path", "more_paths", "weights", "demos", "exclude", "train_mask", "val_mask"),
    *("fps", "stride", "action_keys", "action_from", "joints"),
)


def config_for(overrides: Overrides, run_dir: str | None, resumes: bool, has_arrays: bool = False) -> TrainConfig:
    overrides = overrides.only(lambda key: key != "resume")
    if has_arrays:
        require(not overrides.given().get("data.path"), "Give the episodes or data.path, not both.")
        overrides = overrides.adding({"data.path": None, "data.demos": None})
    if run_dir and resumes:
        config = resumed_config(overrides, Path(run_dir))
        fix = f"{run_dir} was trained on arrays. Resume it with diffpolicy.train(episodes, {{'resume': RUN_DIR}})."
    else:
        config = new_config(overrides.adding({"run_dir": run_dir}) if run_dir else overrides)
        fix = "This task has no built-in demonstrations. Add data.path=PATH."
    require(has_arrays or config.data.path or config.data.demos, fix)
    return config


def new_config(overrides: Overrides) -> TrainConfig:
    if (path := overrides.given().get("data.path")) and not overrides.default_task:
        overrides = replace(overrides, default_task="pusht_state" if is_pusht(Path(path).expanduser()) else "auto")
    settings, choices = _inheriting(overrides) if overrides.values.get("init_from") else overrides.compose()
    require(
        choices["recipe"] not in PUSHT_PRESETS or choices["task"] in PUSHT_TASKS,
        f"recipe={choices['recipe']} is a preset for Push-T, and would do badly on other data. Leave it out, and the "
        f"settings are chosen from the data. For Push-T's own data, add one of task={', '.join(PUSHT_TASKS)}.",
    )
    if settings["train"]["minutes"]:
        require(overrides.given().get("train.steps", AUTO) == AUTO, "Give train.minutes or train.steps, not both.")
        settings["train"]["steps"] = AUTO  # in place of a preset's
    return validate(TrainConfig, settings | {"choices": choices, "run_id": token_hex(4)})


def resumed_config(overrides: Overrides, run_dir: Path) -> TrainConfig:
    """The saved settings, with those overrides that leave the policy and what it learns from as they were."""
    require(not is_improvement(run_dir), f"{run_dir} is an improvement. Resume it with improve, not with train.")
    saved, given = saved_form(validate(TrainConfig, read_config(run_dir))), overrides.given()
    saved["data"]["obs_keys"] = saved["data"]["obs_keys"] or _observed_keys(run_dir)
    require(
        Path(given.get("run_dir") or run_dir).expanduser().resolve() == run_dir.resolve(),
        "A run resumes in its own folder. Copy it first, or drop run_dir.",
    )
    groups = {group: given[group] for group in GROUPS if isinstance(given.get(group), str)}
    settings = saved | {"run_dir": str(run_dir)}
    if choice := groups.pop("logger", None):
        settings["logger"] = Overrides([f"logger={choice}"], {}, overrides.config_dir).compose()[0]["logger"]
        settings["choices"] = saved["choices"] | {"logger": choice}
    _check_unchanged(saved["choices"], groups)
    # A command that is repeated asks again for what the run has detected and chosen.
    settled = {key for key, value in given.items() if value == (None if key in DETECTED_KEYS else AUTO)}
    settled -= {"device", "train.precision", "train.compile"}
    changes = overrides.only(lambda key: key not in (*GROUPS, "run_dir", *settled))
    config = validate(TrainConfig, changes.apply(settings))
    _check_unchanged(flatten(saved), flatten(saved_form(config) | {"choices": saved["choices"]}))
    return config


def check_components(config: TrainConfig) -> None:
    """Their mistakes should not wait for demonstrations to be recorded."""
    if config.env:
        ENVS.check(config.env)
    if AUTO not in config.process.values():
        PROCESSES.build(config.process)
    if AUTO not in config.denoiser.values():
        with torch.device("meta"), SizeLimit.for_training():
            DENOISERS.build(config.denoiser, 1, 1)


def check_same_policy(spec: PolicySpec, stored: PolicySpec) -> None:
    """Catches an edited config.yaml, and data of another shape, even where the weights would still load."""
    saved, now = (
        flatten(each.model_dump(mode="json", include={*INHERITED, "action_dim"}) | {"observation": each.obs_shapes})
        for each in (stored, spec)
    )
    changes = [
        f"{key} was {saved.get(key)} and is now {now.get(key)}"
        for key in saved | now
        if saved.get(key) != now.get(key) and key not in FOR_SAMPLING and not isinstance((saved | now)[key], Mapping)
    ]
    require(
        not changes,
        f"The policy has changed since its checkpoint was saved: {'; '.join(changes[:5])}. "
        "Restore the run's config.yaml and its data, or start a new run.",
    )


def saved_form(config: TrainConfig) -> dict[str, Any]:
    """What a resume starts from: usable from any working folder, and without `stop_at`."""
    settings = config.model_dump(mode="json", exclude={"run_dir"})
    settings["train"]["stop_at"] = None
    data = settings["data"]
    data |= {key: absolute(data[key]) for key in ("path", "cache_dir")}
    data["more_paths"] = [absolute(path) for path in data["more_paths"]]
    return settings | {"init_from": absolute(config.init_from)}


def has_data_of_source(config: TrainConfig) -> bool:
    """Whether a fine-tune goes on learning from all that its source did."""
    run, data = _run_of_source(str(config.init_from)), config.data
    old = run.get("data", {})
    if not (data.path or old.get("path")):  # built-in demonstrations always start from the same seed
        return 0 < (old.get("demos") or 0) <= (data.demos or 0) and run.get("env") == config.env
    paths = [data.path, *data.more_paths]
    return all(any(_is_same_path(x, each) for x in paths) for each in (old.get("path"), *old.get("more_paths", ())))


def _run_of_source(init_from: str) -> dict[str, Any]:
    """Its settings. Empty for a policy that is apart from its run."""
    run_dir = run_of(storage.find_policy(init_from))
    return read_config(run_dir) if (run_dir / "config.yaml").exists() else {}


def _is_same_path(first: str | None, second: str | None) -> bool:
    return bool(first and second and Path(first).expanduser().resolve() == Path(second).resolve())


def _inheriting(overrides: Overrides) -> tuple[dict[str, Any], dict[str, str]]:
    """As `overrides.compose`, with the design of the policy in `init_from` wherever they are silent.

    Unless they name others, its run's data and simulator are taken too.
    """
    spec = storage.read_spec(storage.find_policy(overrides.values["init_from"])).without_sampler()
    given, run, sections = overrides.given(), _run_of_source(overrides.values["init_from"]), INHERITED
    old_data = run.get("data", {})
    if given.keys() & {"data.path", "task"} and not _is_same_path(given.get("data.path"), old_data.get("path")):
        old_data = {}
    if old_data and "task" not in given:
        task, sections = run.get("choices", {}).get("task"), INHERITED | {"env"}
        is_known = task in option_names("task", overrides.config_dir)
        overrides = replace(overrides, default_task=task if is_known else "auto")
    own = {key for key in given if key not in GROUPS and key.partition(".")[0] in sections}
    settings, choices = overrides.only(lambda key: key not in own).compose()
    design = spec.model_dump(mode="json", include=sections - (given.keys() & GROUPS))
    choices |= {group: design[group]["name"] for group in GROUPS if group in design}
    data = settings["data"]
    named = {key.split(".")[1] for key in flatten(given) if key.startswith("data.")}
    named |= {"weights"} if "more_paths" in named else set()
    data |= {key: old_data[key] for key in HOW_DATA_IS_READ if key in old_data and key not in named}
    if "task" not in given and "obs_keys" not in named:
        data["obs_keys"] = None  # and not those of a task that was only implied
    if (settings | design)["env"]:  # otherwise they are chosen beside the data
        data["obs_keys"] = data["obs_keys"] or list(spec.observations)
    data["aliases"] = spec.alias_settings | data["aliases"]
    data["kinds"] = {key: each["name"] for key, each in spec.observations.items()} | data["kinds"]
    return overrides.only(own.__contains__).apply(settings | design), choices


def _observed_keys(run_dir: Path) -> list[str] | None:
    """Early runs did not save the keys that were detected, and detection has since learnt more kinds."""
    for checkpoint in storage.list_checkpoints(run_dir).values():
        with suppress(UserError, OSError):
            spec = storage.read_spec(checkpoint / "policy")
            return [*spec.vectors, *spec.cameras]
    return None


def _check_unchanged(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for key, value in reversed(list(wanted.items())):  # a section comes before its settings, which say more
        is_section = isinstance(value, Mapping) and value.keys() >= dict(saved.get(key) or {}).keys()
        require(
            is_section or value == saved.get(key) or key.startswith(FREE_ON_RESUME),
            f"{key} is {saved.get(key)} in this run and cannot become {value} on resume. Start a new run, or "
            f"change only these: {', '.join(k + '*' * k.endswith('.') for k in FREE_ON_RESUME)}.",
        )
