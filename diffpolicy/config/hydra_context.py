"""Sets Hydra up with our YAML files and the user's, and leaves a calling program's own Hydra as it was."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock

import yaml
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.version import VersionBase
from omegaconf.errors import OmegaConfBaseException

from diffpolicy.utils.errors import UserError, require, suggest
from diffpolicy.utils.files import write_text

_PACKAGE = Path(__file__).resolve().parents[1]
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # wheel or checkout
GROUPS = ("task", "recipe", "denoiser", "encoder", "process", "logger")
_HYDRAS_GLOBALS: tuple[type, ...] = (GlobalHydra, JobRuntime, VersionBase)
_lock = RLock()


@contextmanager
def hydra_context(config_dir: Path | None = None, copy: Path | None = None) -> Iterator[list[str]]:
    """Yields the overrides that show Hydra a tidied `copy` of the groups in the user's `config_dir`."""
    with _lock, TemporaryDirectory() as scratch, _explained():
        callers = {kind: Singleton._instances.pop(kind) for kind in _HYDRAS_GLOBALS if kind in Singleton._instances}
        try:
            with initialize_config_dir(str(CONF_DIR), job_name="diffpolicy", version_base="1.3"):
                yield _copy_groups(config_dir, copy or Path(scratch)) if config_dir else []
        finally:
            for kind in _HYDRAS_GLOBALS:
                Singleton._instances.pop(kind, None)
            Singleton._instances.update(callers)


def option_names(group: str, config_dir: Path | None) -> list[str]:
    folders = [root / group for root in (CONF_DIR, config_dir) if root]
    return sorted(path.stem for folder in folders for path in folder.glob("*") if _is_config_file(path))


def quoted(text: str) -> str:
    """As a value in Hydra's grammar."""
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def _copy_groups(config_dir: Path, copy: Path) -> list[str]:
    copy.mkdir(parents=True, exist_ok=True)
    for group in (*GROUPS, "hydra/launcher"):
        for path in filter(_is_config_file, (config_dir / group).rglob("*")):
            target = (copy / path.relative_to(config_dir)).with_suffix(".yaml")
            clash = (CONF_DIR / target.relative_to(copy)).exists() and config_dir != CONF_DIR
            require(not clash, f"{path} has the name of a built-in option, which would hide it. Rename it.")
            write_text(target, _tidied(path, is_global=group in ("task", "recipe")))
    return [f"hydra.searchpath=[{quoted(f'file://{copy}')}]"]


def _is_config_file(path: Path) -> bool:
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
def _explained() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        hint = suggest(name, error.options or [])
        raise UserError(f"There is no {group or 'config'} named '{name}'. {hint}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise UserError(f"Cannot put the configuration together: {error}{cause}") from error
