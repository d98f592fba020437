"""`config.json` lists the built-in kinds of observation in sections of their own, and any others in `observations`."""

from typing import Any

from diffpolicy.utils.errors import require

SHAPES = {"vectors": "vector", "cameras": "image", "clouds": "point_cloud"}
SECTIONS = (*SHAPES, "depth_ranges", "texts")


def from_sections(config: dict[str, Any]) -> dict[str, Any]:
    """Gather them all into `observations`."""
    sections = {name: config.get(name, {}) for name in (*SECTIONS, "observations")}
    for name, section in sections.items():
        require(isinstance(section, dict), f"{name} must be a mapping.")
    found = {
        key: {"name": kind, "shape": shape} for name, kind in SHAPES.items() for key, shape in sections[name].items()
    }
    for key, near_far in sections["depth_ranges"].items():
        found[key] = found.get(key, {}) | {"name": "depth", "near_far": near_far}
    for key, text in sections["texts"].items():
        require(isinstance(text, dict), f"texts.{key} must be a mapping.")
        found[key] = text | {"name": "text"}
    rest = {name: value for name, value in config.items() if name not in SECTIONS}
    return rest | {"observations": found | sections["observations"]}


def to_sections(config: dict[str, Any]) -> dict[str, Any]:
    sections: dict[str, dict[str, Any]] = {name: {} for name in (*SECTIONS, "observations")}
    section_of = {kind: name for name, kind in SHAPES.items()} | {"depth": "cameras"}
    for key, each in config["observations"].items():
        if each["name"] in section_of:
            sections[section_of[each["name"]]][key] = each["shape"]
        elif each["name"] == "text":
            sections["texts"][key] = {"size": each["size"], "known": each["known"]}
        else:
            sections["observations"][key] = each
        if each["name"] == "depth":
            sections["depth_ranges"][key] = each["near_far"]
    return config | sections
