"""From a command line, or a dictionary with the same keys, to plain settings, through Hydra."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self, cast

from hydra import compose
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from diffpolicy.config.design import REGISTRIES
from diffpolicy.config.hydra_context import GROUPS, hydra_context, option_names
from diffpolicy.config.settings import EvalConfig, TrainConfig, flatten
from diffpolicy.registry import AUTO, LOGGERS, validate
from diffpolicy.utils.errors import UserError, require, suggest

PATH_KEYS = (
    *("data.path", "data.cache_dir", "improve.demonstrations"),
    *("run_dir", "resume", "init_from", "checkpoint", "compare", "output_dir"),
)
COMPONENTS = REGISTRIES | {"logger": LOGGERS}
BASE = "diffpolicy_base"  # what conf/config.yaml builds on
GRAMMAR = (
    "Write a list as 'key=[a,b]', and quote text that has commas, spaces, brackets or non-Latin letters twice, "
    "as in \"key='a b'\" or \"key=['a b',c]\"."
)


def defaults(schema: type[BaseModel]) -> dict[str, Any]:
    return to_jsonable_python({key: f.default for key, f in schema.model_fields.items() if not f.is_required()})


@dataclass(frozen=True)
class Overrides:
    arguments: list[str] = field(default_factory=list)
    """In Hydra's grammar."""
    values: dict[str, Any] = field(default_factory=dict)
    """Taken as they are: paths, in which Hydra would give meaning to commas and brackets, and Python's values."""
    config_dir: Path | None = None
    default_task: str | None = None
    """In place of the command line's."""

    @classmethod
    def parse(cls, command_line: Sequence[str]) -> Self:
        arguments, paths, config_dir, remaining = [], {}, None, iter(command_line)
        for argument in remaining:
            key, equals, value = argument.partition("=")
            if key in ("--config-dir", "-cd"):
                config_dir = _folder(value or next(remaining, ""))
            elif key in PATH_KEYS and equals:
                require(value, f"{key}= needs a path after it.")
                paths[key] = None if value == "null" else re.sub(r"^(['\"])(.*)\1$", r"\2", value)
            else:
                require(
                    not key.startswith("-") and (equals or key.startswith("~")),
                    f"Cannot read '{argument}'. Settings are written key=value, such as train.steps=1000; see --help.",
                )
                arguments.append(argument)
        return cls(arguments, paths, config_dir)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], config_dir: str | Path | None = None) -> Self:
        values = to_jsonable_python(dict(settings), inf_nan_mode="constants", fallback=_from_array)
        groups = {key: values.pop(key) for key in GROUPS if isinstance(values.get(key), str)}
        groups |= {key: name for key in COMPONENTS if (name := flatten(values).get(f"{key}.name"))}
        folder = _folder(config_dir) if config_dir else None
        return cls([f"{key}={name}" for key, name in groups.items()], values, folder)

    def given(self) -> dict[str, Any]:
        """Each value by its key."""
        given = {_key(text): _parse_value(text) for text in self.arguments}
        return given | {_key(key): value for key, value in self.values.items()}

    def adding(self, values: Mapping[str, Any]) -> Self:
        return replace(self, values={**self.values, **values})

    def only(self, keep: Callable[[str], bool]) -> Self:
        values = {key: value for key, value in self.values.items() if keep(_key(key))}
        return replace(self, arguments=[text for text in self.arguments if keep(_key(text))], values=values)

    def compose(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Training's settings: the defaults, the chosen YAML files, then these. And each group's option."""
        groups = [text for text in self.arguments if text.partition("=")[0] in GROUPS]
        for text in groups:
            if not isinstance(_parse_value(text), str):  # Hydra would raise a bare ValueError
                raise UserError(f"{text} names no option. Choose from {option_names(_key(text), self.config_dir)}.")
        options = [f"task={self.default_task}", *groups] if self.default_task else groups
        load = _load_options.__wrapped__ if self.config_dir else _load_options  # the user's files may have changed
        settings, choices = load(self.config_dir, *options)
        # A denoiser that is named in place of `auto` gets its option's sizes. The UNet class's own are the paper's.
        name = self.given().get("denoiser.name", flatten(settings).get("denoiser.name"))
        if choices["denoiser"] == AUTO != name and name in option_names("denoiser", self.config_dir):
            settings, choices = load(self.config_dir, *options, f"denoiser={name}")
        return replace(self, arguments=[a for a in self.arguments if a not in groups])._override(settings), {**choices}

    def apply(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that are complete already, such as a run's saved ones, with these on top."""
        return self._override(_escaped(settings))

    def _override(self, base: dict[str, Any]) -> dict[str, Any]:
        self.given()  # for its refusals, which are clearer than Hydra's
        known = flatten(base)
        for text in (*self.arguments, *self.values):
            _check_known(text.partition("=")[0], known)
        forced = [parse_override(text if text.startswith("~") else f"++{text.lstrip('+')}") for text in self.arguments]
        with hydra_context():
            config = OmegaConf.create(base)
            ConfigLoaderImpl._apply_overrides_to_config(forced, config)  # as `compose` would, which is far slower
            for key, value in self.values.items():
                OmegaConf.update(config, _key(key), _escaped(value), force_add=True)
            return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


@cache
def _load_options(config_dir: Path | None, *options: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The defaults under these `group=option` files, with interpolations left open; and each group's option."""
    with hydra_context(config_dir) as search_path:
        store = ConfigStore.instance()
        store.store(BASE, defaults(TrainConfig), package="_global_")
        for group, _, name in (text.partition("=") for text in options):
            if (
                name not in option_names(group, config_dir)
                and group in COMPONENTS
                and name in COMPONENTS[group].names()
            ):
                store.store(name, {"name": name}, group)  # a registered component needs no YAML file
        config = compose("config", [*search_path, *options], return_hydra_config=True)
        settings = cast(dict[str, Any], OmegaConf.to_container(config))
    choices = settings.pop("hydra")["runtime"]["choices"]
    return settings, {group: name for group, name in choices.items() if group in GROUPS}


def eval_config(overrides: Overrides) -> EvalConfig:
    return validate(EvalConfig, overrides.apply(defaults(EvalConfig)))


def _key(text: str) -> str:
    return text.partition("=")[0].lstrip("+~")


def parse_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        raise UserError(f"Cannot read the setting {text}. {GRAMMAR}") from error


def _parse_value(text: str) -> Any:
    parsed, fix = parse_override(text), "To train with each of several values, add --multirun."
    require(not parsed.is_sweep_override(), f"Cannot read the setting {text}. {GRAMMAR} {fix}")
    return parsed.value()


def _check_known(key: str, known: Mapping[str, Any]) -> None:
    require(key not in ("+task", "+recipe"), f"Write {key[1:]}=NAME, without the plus.")
    parent = key.rpartition(".")[0]
    # A component's constructor has settings that its YAML file leaves out. Its registry checks those.
    if (
        key in known
        or key.startswith(("+", "~"))
        or (parent in known and parent in (*COMPONENTS, "auxiliary", "locator"))
        or (key.startswith("robot.") and "robot" in known)
        or (parent == "env" and known.get(parent))
    ):
        return
    require(not key.startswith(("hydra.", "hydra/")), f"{key} only applies to a sweep, which --multirun starts.")
    require(known.get(parent, True), f"{parent} is empty in this task. To add to it, write +{key}=...")
    siblings = [name for name in known if name.rpartition(".")[0] == parent] + [*GROUPS] * (not parent)
    raise UserError(f"{key} is not a setting. {suggest(key, set(siblings or known))} (--cfg lists them all.)")


def _escaped(value: Any) -> Any:
    """So that OmegaConf takes `${` for text."""
    if isinstance(value, Mapping):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_escaped, value)]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _from_array(value: Any) -> Any:
    require(hasattr(value, "tolist") or isinstance(value, range), f"A setting cannot be a {type(value).__name__}.")
    return list(value) if isinstance(value, range) else value.tolist()


def _folder(name: str | Path) -> Path:
    folder = Path(name).expanduser().resolve()
    require(name and folder.is_dir(), f"--config-dir needs a folder; '{name}' is none.")
    return folder
