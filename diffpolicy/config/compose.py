"""From a command line to plain settings, through Hydra."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from diffpolicy.utils.errors import UserError, require, suggest
from diffpolicy.utils.files import write_text

_PACKAGE = Path(__file__).resolve().parents[1]
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # wheel or checkout
GROUPS = ("task", "recipe", "denoiser", "encoder", "process", "logger")
PATH_KEYS = ("data.path", "data.cache_dir", "run_dir", "resume", "init_from", "checkpoint", "compare", "output_dir")


@dataclass
class CommandLine:
    overrides: list[str] = field(default_factory=list)
    paths: dict[str, str | None] = field(default_factory=dict)
    """Kept from Hydra, whose grammar gives meaning to commas, spaces, brackets and `${`."""
    config_dir: Path | None = None
    show_config: bool = False

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> "CommandLine":
        line, remaining = cls(), iter(arguments)
        for argument in remaining:
            key, equals, value = argument.partition("=")
            if key in ("--config-dir", "-cd"):
                folder = value or next(remaining, "")
                line.config_dir = Path(folder).expanduser().resolve()
                require(folder and line.config_dir.is_dir(), f"--config-dir needs a folder; '{folder}' is none.")
            elif key == "--cfg" or (key == "job" and line.show_config):  # Hydra's own spelling is --cfg job
                line.show_config = True
            elif key in PATH_KEYS and equals:
                require(value, f"{key}= needs a path after it.")
                line.paths[key] = None if value == "null" else re.sub(r"^(['\"])(.*)\1$", r"\2", value)
            else:
                require(
                    not key.startswith("-") and (equals or key.startswith("~")),
                    f"Cannot read '{argument}'. Settings are written key=value, such as train.steps=1000; see --help.",
                )
                line.overrides.append(argument)
        return line

    def compose(self, config_name: str) -> tuple[dict[str, Any], dict[str, str]]:
        """The settings, and the option taken in each group."""
        chosen_groups = [text for text in self.overrides if text.partition("=")[0] in GROUPS]
        with (
            explained(),
            search_path(self.config_dir) as own_groups,
            initialize_config_dir(str(CONF_DIR), version_base="1.3"),
        ):
            known = _known_settings(config_name, (*own_groups, *chosen_groups))
            for key in [*self.paths, *self.values()]:
                _check_known(key, known)
            config = compose(config_name, own_groups + self.overrides, return_hydra_config=True)
            choices = {group: name for group, name in config.hydra.runtime.choices.items() if group in GROUPS}
            config = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            settings = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
        for key, path in self.paths.items():
            assign(settings, key, path)
        return settings, choices

    def values(self) -> dict[str, Any]:
        """The overrides' values, by their keys as typed."""
        values = {}
        for text in self.overrides:
            try:
                parsed = OverridesParser.create().parse_override(text)
            except OverrideParseException:
                parsed = None
            if parsed is None or parsed.is_sweep_override():
                raise UserError(
                    f"Cannot read the setting {text}. Write a list as 'key=[a,b]', and quote text that has commas, "
                    "spaces, brackets or non-Latin letters twice, as in \"key='a b'\" or \"key=['a b',c]\". "
                    "To train with each of several values, add --multirun."
                )
            values[text.partition("=")[0]] = parsed.value()
        return values


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every value, nested ones and their parents alike, by its dotted key."""
    flat = {}
    for key, value in settings.items():
        flat[f"{prefix}{key}"] = value
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
    return flat


def assign(settings: dict[str, Any], dotted_key: str, value: Any) -> None:
    *parents, name = dotted_key.split(".")
    for parent in parents:
        settings = settings[parent]
    settings[name] = value


def override(settings: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of settings that did not come from Hydra, changed by `CommandLine.values` as Hydra would change it."""
    changed = deepcopy(dict(settings))
    for typed, value in values.items():
        _check_known(typed, flatten(changed))
        *parents, name = typed.lstrip("+~").split(".")
        section = changed
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        if typed.startswith("~"):
            section.pop(name, None)
        else:
            section[name] = _merged(section.get(name), value)
    return changed


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


@lru_cache(maxsize=64)  # the jobs of a sweep ask again and again; a user's groups have a new folder each time
def _known_settings(config_name: str, groups: tuple[str, ...]) -> Mapping[str, Any]:
    return flatten(cast(Any, OmegaConf.to_container(compose(config_name, list(groups)))))


def _check_known(key: str, known: Mapping[str, Any]) -> None:
    if key not in known and key not in GROUPS and not key.startswith(("+", "~")):
        require(not key.startswith(("hydra.", "hydra/")), f"{key} only applies to a sweep, which --multirun starts.")
        parent = key.rpartition(".")[0]
        if parent in known and not known[parent]:
            raise UserError(f"{parent} is empty in this task. To add to it, write +{key}=...")
        siblings = [name for name in known if name.rpartition(".")[0] == parent]
        siblings += [] if parent else GROUPS
        raise UserError(f"{key} is not a setting. {suggest(key, set(siblings or known))} (--cfg lists them all.)")


def quoted(text: str) -> str:
    """As a value in Hydra's grammar."""
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


@contextmanager
def search_path(config_dir: Path | None) -> Iterator[list[str]]:
    with TemporaryDirectory() if config_dir else nullcontext("") as copy:
        yield copy_groups(config_dir, Path(copy))


def copy_groups(config_dir: Path | None, copy: Path) -> list[str]:
    """Make a tidied copy of the user's groups, and return the override that shows it to Hydra."""
    if config_dir is None:
        return []
    copy.mkdir(parents=True, exist_ok=True)
    for group in (*GROUPS, "hydra/launcher"):
        for path in filter(is_config_file, (config_dir / group).rglob("*")):
            target = (copy / path.relative_to(config_dir)).with_suffix(".yaml")
            clash = (CONF_DIR / target.relative_to(copy)).exists() and config_dir != CONF_DIR
            require(not clash, f"{path} has the name of a built-in option, which would win. Rename it.")
            write_text(target, _tidied(path, is_global=group in ("task", "recipe")))
    return [f"hydra.searchpath=[{quoted(f'file://{copy}')}]"]


def is_config_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")


def _tidied(path: Path, is_global: bool) -> str:
    """Hydra misses a `@package` line after a byte-order mark, a comment or `---`, and the line is easily forgotten."""
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
        yaml.compose(text)  # here, so that the message has the user's own file and line
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it in that encoding.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Look for tabs and no-break spaces too.\n{error}") from None
    lines = text.splitlines()
    packages = [line for line in lines if re.match(r"#\s*@package\s", line)] or ["# @package _global_"] * is_global
    return "\n".join([*packages[:1], *lines, ""])


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        raise UserError(
            f"There is no {group or 'config'} named '{name}'. {suggest(name, error.options or [])}"
        ) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise UserError(f"Cannot put the configuration together: {error}{cause}") from error
