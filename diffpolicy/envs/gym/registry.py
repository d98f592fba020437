"""Finds a Gymnasium environment by its id. Ids are stored with policies, so an id never decides what is imported."""

import os
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from diffpolicy.registry import ENVS
from diffpolicy.utils.errors import UserError, require

IMPORT_VARIABLE = "DIFFPOLICY_IMPORT"
KNOWN_PACKAGES = {"gym_pusht/": "gym_pusht", "gym_aloha/": "gym_aloha", "gym_xarm/": "gym_xarm"}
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
    ENVS.names()  # loads the plugins
    modules = os.environ.get(IMPORT_VARIABLE, "").replace(",", " ").split()
    for name in modules + [package for prefix, package in KNOWN_PACKAGES.items() if id.startswith(prefix)]:
        try:
            import_module(name)
        except ImportError as error:
            raise UserError(f"Cannot import {name}: {error}. Install it, or add its folder to PYTHONPATH.") from error
    if id not in gymnasium.registry:
        hint = "".join(
            f" Did you mean '{near}'?" for near in get_close_matches(id, gymnasium.registry, n=1, cutoff=0.8)
        )
        raise UserError(
            f"Gymnasium has no environment '{id}'.{hint} If a module of yours registers it, "
            f"set the environment variable {IMPORT_VARIABLE}=MODULE."
        )
    return gymnasium.registry[id]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)
