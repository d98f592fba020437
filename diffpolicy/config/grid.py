"""The jobs that a command line with lists of values stands for."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import islice, product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException

from diffpolicy.config.compose import CONF_DIR, PATH_KEYS, CommandLine, is_config_file, quoted
from diffpolicy.utils.errors import UserError, require

MAX_JOBS = 1000  # Slurm's usual limit on an array
MAX_NAME_LENGTH = 120


@dataclass(frozen=True)
class Grid:
    fixed: CommandLine
    """What all jobs share."""
    axes: dict[str, list[str]]
    """The values of each swept key, in Hydra's grammar."""

    @classmethod
    def of(cls, line: CommandLine) -> "Grid":
        grid = cls(CommandLine(config_dir=line.config_dir), {})
        for key, path in line.paths.items():
            if key != "run_dir" and path and "," in path and not Path(path).expanduser().exists():
                grid.axes[key] = list(dict.fromkeys(map(quoted, path.split(","))))
            else:
                grid.fixed.paths[key] = path
        for text in line.overrides:
            parsed = _parse(text)
            key = parsed.get_key_element()
            if parsed.is_sweep_override():
                grid.axes[key] = list(dict.fromkeys(_values(parsed, line.config_dir)))
            elif key == "seed":  # named even so, in case more are added later
                grid.axes[key] = [parsed.get_value_element_as_str()]
            else:
                grid.fixed.overrides.append(text)
        require(
            0 < math.prod(map(len, grid.axes.values())) <= MAX_JOBS,
            f"A sweep has from 1 to {MAX_JOBS} jobs. Check the values of {', '.join(grid.axes)}.",
        )
        return grid

    def overrides(self) -> list[str]:
        """For Hydra's sweeper. Paths that all jobs share are kept from it."""
        return [*self.fixed.overrides, *(f"{key}={','.join(values)}" for key, values in self.axes.items())]

    def jobs(self) -> list[list[str]]:
        return [list(job) for job in product(*([f"{key}={v}" for v in values] for key, values in self.axes.items()))]

    def swept(self, overrides: Sequence[str]) -> dict[str, str]:
        """One job's values, without their quotes."""
        given = {parsed.get_key_element(): parsed for parsed in map(_parse, overrides)}
        values = {key: (given[key].value(), given[key].get_value_element_as_str()) for key in self.axes}
        return {key: value if isinstance(value, str) else text for key, (value, text) in values.items()}

    def line(self, overrides: Sequence[str]) -> CommandLine:
        swept = [text for text in overrides if text.partition("=")[0] in self.axes.keys() - set(PATH_KEYS)]
        paths = {key: path for key, path in self.swept(overrides).items() if key in PATH_KEYS}
        return replace(self.fixed, overrides=[*self.fixed.overrides, *swept], paths=self.fixed.paths | paths)

    def name(self, overrides: Sequence[str]) -> str:
        """The job's folder. Named by values and not by number, so that a wider sweep finds the finished jobs."""
        exact = ",".join(f"{key.lstrip('+')}={value}" for key, value in sorted(self.swept(overrides).items())) or "job"
        plain = re.sub(r"[^\w.,=+-]+", "_", exact).encode()[:MAX_NAME_LENGTH].decode(errors="ignore")
        return plain if plain == exact else f"{plain}-{sha256(exact.encode()).hexdigest()[:6]}"


def _values(sweep: Override, config_dir: Path | None) -> Iterable[str]:
    require(sweep.is_discrete_sweep(), f"{sweep.input_line} has no end of values. List them: key=a,b,c.")
    if isinstance(pattern := sweep.value(), Glob):  # Hydra's own listing would miss the user's options
        folders = [root / sweep.key_or_group for root in (CONF_DIR, config_dir) if root]
        return pattern.filter(sorted(p.stem for folder in folders for p in folder.glob("*") if is_config_file(p)))
    return islice(sweep.sweep_string_iterator(), MAX_JOBS + 1)


def _parse(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        raise UserError(
            f"Cannot read the setting {text}. Sweep with key=a,b or 'key=range(5)', write a list as 'key=[a,b]', "
            "and quote text that has spaces, brackets or non-Latin letters twice, as in \"key='a b','c d'\"."
        ) from error
