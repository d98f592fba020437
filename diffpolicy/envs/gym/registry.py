"""Finds a Gymnasium environment by its id. Ids are stored with policies, so an id never decides what is imported."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import UserError, require

IMPORT_VARIABLE = "DIFFPOLICY_IMPORT"
KNOWN_PACKAGES = ("gym_pusht", "gym_aloha", "gym_xarm")
IMPORT_PATH = re.compile(r"[\w.]+:[^\W\d].*", re.DOTALL)


def find_spec(id: str, kwargs: Mapping[str, Any]) -> EnvSpec:
    module, colon, bare_id = id.rpartition(":")
    require(
        not colon,
        f"env.id={id} names a module to import, and settings never import code. If you trust '{module}', "
        f"use env.id={bare_id} and set the environment variable {IMPORT_VARIABLE}={module}.",
    )
    for text in _strings(kwargs):  # some environments hand an argument on to gym.make
        require(
            not IMPORT_PATH.fullmatch(text),
            f"'{text}' in env.kwargs looks like module:name, and settings never import code. "
            "Pass it in the kwargs of your own gymnasium.register call.",
        )
    _import_registrations(id)
    if id not in gymnasium.registry:
        raise UserError(
            f"Gymnasium has no environment '{id}'.{did_you_mean(id, gymnasium.registry)} If a module of yours "
            f"registers it, set the environment variable {IMPORT_VARIABLE}=MODULE."
        )
    return gymnasium.registry[id]


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence to append, or nothing if no choice is close."""
    return "".join(f" Did you mean '{near}'?" for near in get_close_matches(name, choices, n=1, cutoff=0.8))


def portable_spec(env: Mapping[str, Any]) -> EnvSpec | None:
    """What Gymnasium has under `env`'s id, in a form that does not need this process's `__main__`."""
    spec = gymnasium.registry.get(str(env.get("id")))
    if spec and isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        return replace(spec, entry_point=getattr(sys.modules["__main__"], spec.entry_point.partition(":")[2]))
    return spec


def register_spec(spec: EnvSpec) -> None:
    """Take over another process's registration: last, or the module that made it would warn of a duplicate."""
    _import_registrations(spec.id)
    gymnasium.registry[spec.id] = spec


def _import_registrations(id: str) -> None:
    ENVS.names()  # loads the plugins
    modules = os.environ.get(IMPORT_VARIABLE, "").replace(",", " ").split()
    for name in modules + [package for package in KNOWN_PACKAGES if id.startswith(f"{package}/")]:
        try:
            import_module(name)
        except ImportError as error:
            raise UserError(f"Cannot import {name}: {error}. Install it, or add its folder to PYTHONPATH.") from error


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
