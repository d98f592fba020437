"""Components by name. Configs and saved policies hold names, never import paths."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from diffpolicy.utils.errors import UserError, require, suggest

Factory = TypeVar("Factory", bound=Callable[..., Any])
Component = dict[str, Any]
"""A component's `name` and its settings, as they stand in YAML."""

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Registry:
    """The factories of one kind of component.

    A factory's first `supplied` arguments, such as shapes, come from the caller. The others are its
    settings, and their annotations are the schema that a config is checked against.
    """

    def __init__(self, kind: str, package: str, supplied: int) -> None:
        self.kind, self.package, self.supplied = kind, package, supplied
        self._factories: dict[str, Callable[..., Any]] = {}

    def register(self, name: str) -> Callable[[Factory], Factory]:
        def add(factory: Factory) -> Factory:
            self._factories[name] = factory
            return factory

        return add

    def names(self) -> list[str]:
        _import_components(self.package)
        return sorted(self._factories)

    def check(self, component: Mapping[str, Any]) -> Component:
        """Validate the settings and spell out every default, so that a saved copy outlives changed defaults."""
        settings = dict(component)
        name = str(settings.pop("name", ""))
        return {"name": name, **validate(self.schema(name), settings, self.kind).model_dump(mode="json")}

    def schema(self, name: str) -> type[BaseModel]:
        require(name in self.names(), f"There is no {self.kind} named '{name}'. {suggest(name, self.names())}")
        return _schema(name, self._factories[name], self.supplied)

    def factory(self, name: str) -> Callable[..., Any]:
        return self._factories[name]

    def build(self, component: Mapping[str, Any], *supplied: Any) -> Any:
        settings = self.check(component)
        return self._factories[settings.pop("name")](*supplied, **settings)


Schema = TypeVar("Schema", bound=BaseModel)


def validate(schema: type[Schema], values: Mapping[str, Any], prefix: str = "") -> Schema:
    """Check `values`, naming each bad setting as it would be typed on the command line."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = ".".join(str(part) for part in (prefix, *problem["loc"]) if part != "")
            if problem["type"] == "extra_forbidden":
                hint = suggest(str(problem["loc"][0]), schema.model_fields) if len(problem["loc"]) == 1 else ""
                problems[key] = f"{key} is not a setting. {hint}"
            elif problem["type"] == "missing":
                problems[key] = f"{key} needs a value."
            elif problem["type"] == "value_error":
                problems[key] = str(problem["ctx"]["error"])
            else:
                problems[key] = f"{key}={problem['input']}: {problem['msg']}."
        raise UserError("\n".join(problems.values())) from None


@cache
def _schema(name: str, factory: Callable[..., Any], supplied: int) -> type[BaseModel]:
    parameters = list(inspect.signature(factory, eval_str=True).parameters.values())[supplied:]
    fields: dict[str, Any] = {p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters}
    return create_model(name, __config__=STRICT, **fields)


@cache
def _import_components(package: str) -> None:
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")
    for plugin in entry_points(group="diffpolicy.plugins"):
        plugin.load()


DENOISERS = Registry("denoiser", "diffpolicy.models", supplied=2)  # action size, condition size
ENCODERS = Registry("encoder", "diffpolicy.models.encoders", supplied=1)  # frames of history
PROCESSES = Registry("process", "diffpolicy.processes", supplied=0)
TRANSFORMS = Registry("transform", "diffpolicy.policy.transforms", supplied=0)
ENVS = Registry("env", "diffpolicy.envs", supplied=0)
LOGGERS = Registry("logger", "diffpolicy.training.loggers", supplied=4)  # folder, run id, step, config
