"""Components by name. Configs and saved policies hold names, never import paths."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, WrapSerializer, WrapValidator, create_model

from diffpolicy.utils.errors import UserError, suggest

Factory = TypeVar("Factory", bound=Callable[..., Any])
Component = dict[str, Any]
"""A component's `name` and its settings, as they stand in YAML."""

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
AUTO: Any = "auto"


def _keep_auto(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    return value if isinstance(value, str) and value == AUTO else otherwise(value)


_OR_AUTO = WrapValidator(_keep_auto), WrapSerializer(_keep_auto)
T = TypeVar("T")
OrAuto = Annotated[T, _OR_AUTO[0], _OR_AUTO[1]]
"""A setting that may be `auto` until `recipe.resolve` has seen the data. Nothing else reads it before then."""


class Registry:
    """The factories of one kind of component. The built-in ones are in `modules`, or directly below them.

    A factory's first `supplied` arguments, such as shapes, come from the caller. The others are its
    settings, and their annotations are the schema that a config is checked against.
    """

    def __init__(self, kind: str, *modules: str, supplied: int) -> None:
        self.kind, self.modules, self.supplied = kind, modules, supplied
        self._factories: dict[str, Callable[..., Any]] = {}

    def register(self, name: str) -> Callable[[Factory], Factory]:
        def add(factory: Factory) -> Factory:
            self._factories[name] = factory
            return factory

        return add

    def names(self) -> list[str]:
        _import_components(self.modules)
        return sorted(self._factories)

    def __getitem__(self, name: str) -> Any:
        if name not in self.names():
            raise UserError(
                f"There is no {self.kind} named '{name}'. {suggest(name, self.names())} If it is your own, first "
                f"import the module that calls register({name!r}) for it, or name that module in the entry point "
                "group diffpolicy.plugins."
            )
        return self._factories[name]

    def schema(self, name: str, may_be_auto: bool = False) -> type[BaseModel]:
        return _schema(name, self[name], self.supplied, may_be_auto)

    def check(self, component: Mapping[str, Any], prefix: str = "", may_be_auto: bool = False) -> Component:
        """Validate the settings and spell out every default, so that a saved copy outlives changed defaults."""
        settings = dict(component)
        name = str(settings.pop("name", ""))
        checked = validate(self.schema(name, may_be_auto), settings, prefix or self.kind)
        return {"name": name, **checked.model_dump(mode="json")}

    def build(self, component: Mapping[str, Any], *supplied: Any) -> Any:
        settings = self.check(component)
        return self[settings.pop("name")](*supplied, **settings)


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
def _schema(name: str, factory: Callable[..., Any], supplied: int, may_be_auto: bool) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for parameter in list(inspect.signature(factory, eval_str=True).parameters.values())[supplied:]:
        kind: Any = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[parameter.name] = Annotated[kind, *_OR_AUTO] if may_be_auto else kind, default
    return create_model(name, __config__=STRICT, **fields)


@cache
def _import_components(modules: tuple[str, ...]) -> None:
    for name in modules:
        for child in pkgutil.iter_modules(getattr(import_module(name), "__path__", [])):
            import_module(f"{name}.{child.name}")
    for plugin in entry_points(group="diffpolicy.plugins"):
        plugin.load()


DENOISERS = Registry("denoiser", "diffpolicy.models", supplied=2)  # action size, condition size
ENCODERS = Registry("encoder", "diffpolicy.models.encoders", supplied=1)  # frames of history
MODALITIES = Registry("modality", "diffpolicy.modalities", supplied=2)  # key, policy design
OBJECTIVES = Registry("objective", "diffpolicy.policy.objectives", "diffpolicy.envs.pusht.locator", supplied=0)
PROCESSES = Registry("process", "diffpolicy.processes", supplied=0)
SAMPLERS = Registry("sampler", "diffpolicy.improvement.samplers", supplied=3)  # spec, feature shapes, sample width
TRANSFORMS = Registry("transform", "diffpolicy.policy.transforms", "diffpolicy.envs.pusht.transforms", supplied=0)
ENVS = Registry("env", "diffpolicy.envs", supplied=0)
LOGGERS = Registry("logger", "diffpolicy.training.loggers", supplied=4)  # folder, run id, step, config
