"""Write docs/settings.md: types from the schemas, and defaults and meanings from the YAML files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from diffpolicy import registry
from diffpolicy.config.settings import AUTO, EvalConfig, TrainConfig

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "settings.md"
SETTING = re.compile(r"(?P<indent> *)(?P<name>\w+):(?P<value>.*?)(?:  # (?P<meaning>.*))?")
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
REGISTRIES = (
    *(registry.DENOISERS, registry.ENCODERS, registry.PROCESSES),
    *(registry.TRANSFORMS, registry.ENVS, registry.LOGGERS),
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


def written(path: Path) -> dict[str, tuple[str, str]]:
    """Each setting of a YAML file of up to two levels: its value as written, and the comment beside it."""
    found, section = {}, ""
    for match in filter(None, map(SETTING.fullmatch, path.read_text(encoding="utf-8").splitlines())):
        section = section if match["indent"] else match["name"]
        key = f"{section}.{match['name']}" if match["indent"] else section
        if match["value"].strip():
            found[key] = match["value"].strip(), match["meaning"] or ""
    return found


def command_rows(model: type[BaseModel], path: Path) -> Iterator[tuple[str, ...]]:
    schema = model.model_json_schema()
    for key, (default, meaning) in written(path).items():
        section, _, name = key.partition(".")
        field = schema["properties"][section]
        if name:
            section_schema = schema["$defs"].get(field.get("$ref", "").rpartition("/")[2])
            field = section_schema["properties"][name] if section_schema else {}
        yield f"`{key}`", describe(field) + " or auto" * (key in AUTO), f"`{default}`", meaning


def component_rows(components: registry.Registry) -> Iterator[tuple[str, ...]]:
    for name in components.names():
        path = ROOT / "conf" / components.kind / f"{name}.yaml"
        in_yaml = written(path) if path.exists() else {}
        model = components.schema(name)
        for setting, field in model.model_json_schema()["properties"].items():
            own = yaml.safe_dump([field["default"]], default_flow_style=True)[1:-2] if "default" in field else ""
            default, meaning = in_yaml.get(setting, (own, ""))
            yield f"`{name}`", f"`{setting}`", describe(field), default and f"`{default}`", meaning


def table(title: str, header: str, rows: Iterator[tuple[str, ...]]) -> str:
    lines = [header.split(), ["---"] * len(header.split()), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def page() -> str:
    header = "Setting Type Default Meaning"
    return "".join(
        [
            INTRODUCTION,
            table("train", header, command_rows(TrainConfig, ROOT / "conf" / "config.yaml")),
            table("eval", header, command_rows(EvalConfig, ROOT / "conf" / "eval.yaml")),
            *(table(components.kind, f"Name {header}", component_rows(components)) for components in REGISTRIES),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
