"""Write docs/settings.md: each setting's type, default and comment, from where it is defined."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, WrapValidator
from pydantic_core import to_jsonable_python

from diffpolicy import registry
from diffpolicy.config.settings import EvalConfig, ImproveConfig, TrainConfig

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "settings.md"
COMMENTED = re.compile(r"^ *(\w+): .*?  # (.*)$", re.MULTILINE)
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
REGISTRIES = (
    *(registry.DENOISERS, registry.ENCODERS, registry.PROCESSES),
    *(registry.TRANSFORMS, registry.OBJECTIVES, registry.ENVS, registry.LOGGERS),
)
INTRODUCTION = """\
# Settings

Written by `scripts/settings_reference.py`. Tasks and recipes change some defaults: `--cfg` prints what a command line
comes to, and [configuration](configuration.md) says how to set them.
"""


def describe(schema: dict[str, Any]) -> str:
    """A JSON schema in a few words."""
    if "anyOf" in schema:
        return " or ".join(map(describe, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(map(str, schema["enum"]))
    if "prefixItems" in schema:
        return f"[{', '.join(item.get('type', 'value') for item in schema['prefixItems'])}]"
    if schema.get("items"):
        return f"list of {describe(schema['items'])}"
    bounds = ", ".join(f"{sign} {schema[name]:.10g}" for name, sign in BOUNDS.items() if name in schema)
    kind = schema.get("type", "object" if "$ref" in schema else "any")
    return f"{'mapping' if kind == 'object' else kind} {bounds}".strip()


def comments(owner: Any) -> dict[str, str]:
    """The comment beside each field or argument, in a class and the classes that it builds on."""
    sources = [inspect.getsource(kind) for kind in reversed(owner.__mro__) if kind.__module__.startswith("diffpolicy")]
    return {name: text for name, text in COMMENTED.findall("".join(sources)) if not text.startswith("noqa")}


def shown(value: Any) -> str:
    return f"`{yaml.safe_dump([to_jsonable_python(value)], default_flow_style=True, width=999)[1:-2]}`"


def command_rows(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, ...]]:
    schema = model.model_json_schema()["properties"]
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from command_rows(type(field.default), f"{prefix}{name}.")
        elif not field.is_required():
            may_be_auto = any(isinstance(each, WrapValidator) for each in field.metadata)
            kind = describe(schema[name]) + " or auto" * may_be_auto
            yield f"`{prefix}{name}`", kind, shown(field.default), comments(model).get(name, "")


def component_rows(components: registry.Registry) -> Iterator[tuple[str, ...]]:
    for name in components.names():
        path = ROOT / "conf" / components.kind / f"{name}.yaml"
        text = path.read_text(encoding="utf-8") if path.exists() else "{}"
        preset, meanings = yaml.safe_load(text), comments(components[name]) | dict(COMMENTED.findall(text))
        for setting, field in components.schema(name).model_json_schema()["properties"].items():
            default = preset.get(setting, field.get("default", ...))
            yield (
                f"`{name}`",
                f"`{setting}`",
                describe(field),
                "" if default is ... else shown(default),
                meanings.get(setting, ""),
            )


def table(title: str, header: str, rows: Iterator[tuple[str, ...]]) -> str:
    lines = [header.split(), ["---"] * len(header.split()), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page() -> str:
    header = "Setting Type Default Meaning"
    return "".join(
        [
            INTRODUCTION,
            table("train", header, command_rows(TrainConfig)),
            table("eval", header, command_rows(EvalConfig)),
            table("improve", header, command_rows(ImproveConfig)),
            *(table(components.kind, f"Name {header}", component_rows(components)) for components in REGISTRIES),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
