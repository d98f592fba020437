"""Another trainer's settings, read one by one with their types checked."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from diffpolicy.interop.inert_pickle import unwrapped
from diffpolicy.utils.errors import UserError, require

REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")
SUM = re.compile(r"\$\{eval: ?(['\"]?)(\d{1,9}) ?\+ ?(\d{1,9})\1\}")
"""The one `eval` that the original's configs put in a setting that is needed here. It is matched, never evaluated."""
MAX_REFERENCES = 100
REQUIRED: Any = object()


class Settings:
    """A section of a JSON or OmegaConf config. References such as `${task.horizon}` are followed; resolvers are not."""

    def __init__(self, values: Any, label: str = "", parent: Self | None = None) -> None:
        self._values, self.label, self._parent = unwrapped(values), label, parent
        require(isinstance(self._values, dict), f"Its {label or 'config'} is missing, or is no group of settings.")

    def names(self) -> list[str]:
        return [str(name) for name in self._values]

    def has(self, name: str) -> bool:
        return unwrapped(self._values.get(name)) is not None

    def section(self, name: str) -> "Settings":
        value, owner = self._follow(self._values.get(name), self._named(name), [])
        return Settings(value, self._named(name), owner)

    def get(self, name: str, kind: Any, default: Any = REQUIRED) -> Any:
        """The setting as the type `kind`. `default` stands for a missing one and for null."""
        label = self._named(name)
        value, owner = self._follow(self._values.get(name), label, [])
        if value is None:
            require(default is not REQUIRED, f"Its config has no {label}.")
            return default
        if isinstance(value, list | tuple):
            value = [owner._follow(item, label, [])[0] for item in value]
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            shown = f"={value!r:.80}" if isinstance(value, str | int | float) else ""
            raise UserError(f"{label}{shown} is not supported: {error.errors()[0]['msg']}.") from None

    def expect(self, supported: Mapping[str, Collection[Any]]) -> None:
        """Refuse a setting whose value is none of those given for it. A missing one is fine."""
        for name, values in supported.items():
            value = self.get(name, bool | int | float | str, None)
            require(value is None or value in values, f"{self._named(name)}={value!r:.80} is not supported.")

    def refuse_others(self, known: Collection[str]) -> None:
        """Settings that are null, and Hydra's own such as `_target_`, are fine."""
        for name in self.names():
            require(
                name in known or name.startswith("_") or not self.has(name),
                f"{self._named(name):.200} is not supported, and may change what the policy computes.",
            )

    def _named(self, name: str) -> str:
        return f"{self.label}.{name}" if self.label else name

    def _follow(self, node: Any, label: str, seen: list[str]) -> tuple[Any, "Settings"]:
        """The value that `node` stands for, and the section that holds it."""
        value = unwrapped(node)
        if not (isinstance(value, str) and "${" in value):
            return value, self
        seen.append(value)
        require(len(seen) <= MAX_REFERENCES, f"{label} refers to itself, or through too many other settings.")
        if match := REFERENCE.fullmatch(value):
            return self._look_up(match, label, seen)

        def substitute(match: re.Match[str]) -> str:
            found = self._look_up(match, label, seen)[0]
            return str(found) if isinstance(found, int) else match[0]

        if len(value) < 200 and (match := SUM.fullmatch(REFERENCE.sub(substitute, value))):
            return int(match[2]) + int(match[3]), self
        raise UserError(
            f"{label} is {value!r:.100}, and expressions are never evaluated. "
            "If you trust the file, call OmegaConf.resolve on its `cfg`, save it and import that."
        )

    def _look_up(self, reference: re.Match[str], label: str, seen: list[str]) -> tuple[Any, "Settings"]:
        section, levels = self, len(reference[1]) - 1  # no dot: from the root; one: from here
        while levels and section._parent:
            section, levels = section._parent, levels - 1
        value = section._values
        for name in reference[2].split("."):
            require(isinstance(value, dict) and name in value, f"{label} refers to {reference[0]}, which is missing.")
            holder = section if value is section._values else Settings(value, label, section)
            value, section = holder._follow(value[name], label, seen)
        return value, section
