"""The settings of a new run, or of a resumed one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from secrets import token_hex
from typing import Any

from diffpolicy.config.compose import GROUPS, CommandLine, flatten, override
from diffpolicy.config.settings import AUTO, TrainConfig
from diffpolicy.policy.io import storage
from diffpolicy.policy.spec import PolicyDesign, PolicySpec
from diffpolicy.registry import validate
from diffpolicy.training.run_folder import read_config
from diffpolicy.utils.errors import UserError, require

FREE_ON_RESUME = (
    *("train.steps", "train.stop_at", "train.log_every", "train.accumulation", "train.precision", "train.compile"),
    *("eval.", "checkpoint.", "logger", "device"),
    *("data.path", "data.more_paths", "data.cache_dir", "data.workers"),
)
DETECTED = {"data.obs_keys": None, "data.action_keys": None} | dict.fromkeys(AUTO, "auto")
"""Settings that a run saves as it found them, and the values that ask for that."""
FOR_SAMPLING = ("policy.n_action_steps", "process.inference_steps", "process.noise_scale")
FINE_TUNING_SHARE, GENTLE_RATE = 0.1, 1e-4  # rates that suit a fresh network make a trained one forget
INHERITED = set(PolicyDesign.model_fields) - {"env"}


def new_config(line: CommandLine) -> TrainConfig:
    settings, choices = _inheriting(line) if line.paths.get("init_from") else line.compose("config")
    return validate(TrainConfig, settings | {"choices": choices, "run_id": token_hex(4)})


def resumed_config(line: CommandLine, run_dir: Path) -> TrainConfig:
    """The saved settings, with those overrides that leave the policy and what it learns from as they were."""
    saved = saved_form(validate(TrainConfig, read_config(run_dir) | {"run_dir": run_dir}))
    saved["data"]["obs_keys"] = saved["data"]["obs_keys"] or _observed_keys(run_dir)
    changes = {key: value for key, value in line.values().items() if (key, value) not in DETECTED.items()}
    changes |= line.paths
    other_folder = Path(changes.pop("run_dir", None) or run_dir).expanduser()
    require(
        other_folder.resolve() == run_dir.resolve(),
        "A run resumes in its own folder. Copy it first, or drop run_dir.",
    )
    groups = {group: str(changes.pop(group)) for group in GROUPS if group in changes}
    settings = saved | {"run_dir": run_dir}
    if choice := groups.pop("logger", None):
        settings["logger"] = CommandLine([f"logger={choice}"], {}, line.config_dir).compose("config")[0]["logger"]
        settings["choices"] = saved["choices"] | {"logger": choice}
    _check_unchanged(saved["choices"], groups)
    config = validate(TrainConfig, override(settings, changes))
    _check_unchanged(flatten(saved), flatten(saved_form(config) | {"choices": saved["choices"]}))
    return config


def check_same_policy(checkpoint: Path, spec: PolicySpec) -> None:
    """Catches an edited config.yaml, and data of another shape, even where the weights would still load."""
    fields = INHERITED | {"vectors", "cameras", "action_dim"}
    stored = storage.read_spec(checkpoint / "policy")
    saved, now = (flatten(each.model_dump(mode="json", include=fields)) for each in (stored, spec))
    changes = [
        f"{key} was {saved.get(key)} and is now {now.get(key)}"
        for key in saved | now
        if saved.get(key) != now.get(key) and key not in FOR_SAMPLING and not isinstance((saved | now)[key], Mapping)
    ]
    require(
        not changes,
        f"The policy has changed since {checkpoint} was saved: {'; '.join(changes[:5])}. "
        "Restore the run's config.yaml and its data, or start a new run.",
    )


def saved_form(config: TrainConfig) -> dict[str, Any]:
    """What a resume starts from: usable from any working folder, and without `stop_at`."""
    settings = config.model_dump(mode="json", exclude={"run_dir"})
    settings["train"]["stop_at"] = None
    data = settings["data"]
    data |= {key: _absolute(data[key]) for key in ("path", "cache_dir")}
    data["more_paths"] = [_absolute(path) for path in data["more_paths"]]
    return settings | {"init_from": _absolute(config.init_from)}


def _inheriting(line: CommandLine) -> tuple[dict[str, Any], dict[str, str]]:
    """As `line.compose`, with the design of the policy in `init_from` wherever the command line is silent."""
    spec = storage.read_spec(storage.find_policy(str(line.paths["init_from"])))
    values = line.values()
    # Held back from Hydra, which knows the settings of the default denoiser and not those of the inherited one.
    own = {k: v for k, v in values.items() if k not in GROUPS and k.lstrip("+~").partition(".")[0] in INHERITED}
    rest = [text for text in line.overrides if text.partition("=")[0] not in own]
    settings, choices = replace(line, overrides=rest).compose("config")
    design = spec.model_dump(mode="json", include=INHERITED - (values.keys() & GROUPS))
    choices |= {group: design[group]["name"] for group in GROUPS if group in design}
    settings["data"]["obs_keys"] = settings["data"]["obs_keys"] or list(spec.obs_shapes)
    settings = override(settings | design, own)
    rates = validate(TrainConfig, settings | {"choices": choices, "run_id": ""}).optimizer
    if rates.name == "muon" or rates.lr > GENTLE_RATE:
        for name in ("lr", "muon_lr"):
            if not any(key.lstrip("+") in ("optimizer", f"optimizer.{name}") for key in values):
                settings["optimizer"][name] = float(f"{getattr(rates, name) * FINE_TUNING_SHARE:.6g}")
    return settings, choices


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


def _absolute(location: str | None) -> str | None:
    return location if not location or "://" in location else str(Path(location).expanduser().absolute())
