"""Write docs/settings.md: each setting's default and comment, from where it is defined."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from diffpolicy import registry
from diffpolicy.config.settings import EvalConfig, ImproveConfig, TrainConfig

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "settings.md"
COMMENTED = re.compile(r"^ *(\w+): .*?  # (.*)$", re.MULTILINE)
REGISTRIES = (
    *(registry.DENOISERS, registry.ENCODERS, registry.PROCESSES),
    *(registry.TRANSFORMS, registry.OBJECTIVES, registry.ENVS, registry.LOGGERS),
)
INTRODUCTION = """\
# Settings

This page is written by `scripts/settings_reference.py`. Each setting is shown with its default, or alone if it needs a
value. [Train](training.md#changing-settings) says how to change them, and `--cfg` prints the result. A value of the
wrong type or out of range is refused, with what is allowed.
"""


def comments(owner: Any) -> dict[str, str]:
    """The comment beside each field or argument, in a class and the classes that it builds on."""
    sources = [inspect.getsource(kind) for kind in reversed(owner.__mro__) if kind.__module__.startswith("diffpolicy")]
    return {name: text for name, text in COMMENTED.findall("".join(sources)) if not text.startswith("noqa")}


def choices(schema: dict[str, Any]) -> list[str]:
    return [str(value) for each in schema.get("anyOf", [schema]) for value in each.get("enum", [])]


def entry(name: str, default: Any, schema: dict[str, Any], meaning: str) -> tuple[str, str]:
    """The setting as it is typed on the command line, and what there is to say of it."""
    value = json.dumps(to_jsonable_python(default), separators=(",", ":")).replace('"', "") if default != ... else ""
    others = [choice for choice in choices(schema) if choice != value]
    options = f"{'or' if value else 'one of'} {', '.join(others)}" if others else ""
    meaning = re.sub(r"(^|[;.] )(\w+): ", r"\1\2 means ", meaning)
    return f"`{name}={value}`" if value else f"`{name}`", "; ".join(filter(None, [options, meaning]))


def command_entries(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str]]:
    schema = model.model_json_schema()["properties"]
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from command_entries(type(field.default), f"{prefix}{name}.")
        elif not field.is_required():
            yield entry(prefix + name, field.default, schema[name], comments(model).get(name, ""))


def command_lines(model: type[BaseModel]) -> Iterator[str]:
    """What is the same as in training is not explained again."""
    entries = list(command_entries(model))
    known = set() if model is TrainConfig else set(command_entries(TrainConfig))
    yield from (f"{setting}: {text}" for setting, text in entries if (setting, text) not in known)
    if same := [setting for setting, text in entries if (setting, text) in known]:
        yield f"As in training: {', '.join(same)}"


def component_lines(components: registry.Registry) -> Iterator[str]:
    """Components with the same settings share a line."""
    names = defaultdict(list)
    for name in components.names():
        path = ROOT / "conf" / components.kind / f"{name}.yaml"
        text = path.read_text(encoding="utf-8") if path.exists() else "{}"
        preset, meanings = yaml.safe_load(text), comments(components[name]) | dict(COMMENTED.findall(text))
        entries = [
            entry(key, preset.get(key, field.get("default", ...)), field, meanings.get(key, ""))
            for key, field in components.schema(name).model_json_schema()["properties"].items()
        ]
        names[", ".join(f"{setting} ({note})" if note else setting for setting, note in entries)].append(name)
    return (f"**{', '.join(same)}:** {settings}" for settings, same in names.items() if settings)


def section(title: str, lines: Iterator[str]) -> str:
    return f"\n## {title}\n\n" + "".join(f"- {line}\n" for line in lines)


def page() -> str:
    commands: dict[str, type[BaseModel]] = {"train": TrainConfig, "eval": EvalConfig, "improve": ImproveConfig}
    return "".join(
        [
            INTRODUCTION,
            *(section(name, command_lines(model)) for name, model in commands.items()),
            *(section(components.kind, component_lines(components)) for components in REGISTRIES),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
