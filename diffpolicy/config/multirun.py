"""The jobs that a command line with lists of values stands for, and their launch through Hydra's launchers."""

import math
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import islice, product
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Glob, Override

from diffpolicy.config.compose import Overrides, parse_override
from diffpolicy.config.hydra_context import hydra_context, option_names, quoted
from diffpolicy.utils.errors import UserError, import_extra, require

MAX_JOBS = 1000  # Slurm's usual limit on an array
MAX_NAME_LENGTH = 120
MAX_REQUEUES = 100  # of a Slurm job, at its time limit; Hydra's own default is none
# The job makes its own folder and log.
QUIET_HYDRA = ["hydra.sweep.subdir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]


@dataclass(frozen=True)
class Job:
    overrides: Overrides
    swept: dict[str, str]

    @property
    def name(self) -> str:
        """Of the job's folder. By values and not by number, so that a wider sweep finds the finished jobs."""
        exact = ",".join(f"{key.lstrip('+')}={value}" for key, value in sorted(self.swept.items())) or "job"
        plain = re.sub(r"[^\w.,=+-]+", "_", exact).encode()[:MAX_NAME_LENGTH].decode(errors="ignore")
        return plain if plain == exact else f"{plain}-{sha256(exact.encode()).hexdigest()[:6]}"


def expand(overrides: Overrides) -> list[Job]:
    """One job for each combination of the swept values."""
    shared, axes = [], {}
    for key, path in overrides.values.items():
        if key != "run_dir" and path and "," in path and not Path(path).expanduser().exists():
            axes[key] = path.split(",")
    for text in overrides.only(lambda key: not _is_hydras(key)).arguments:
        parsed = parse_override(text)
        if parsed.is_sweep_override():
            axes[parsed.get_key_element()] = list(_values(parsed, overrides.config_dir))
        elif parsed.get_key_element() == "seed":  # named even so, in case more are added later
            axes["seed"] = [parsed.get_value_element_as_str()]
        else:
            shared.append(text)
    axes = {key: list(dict.fromkeys(values)) for key, values in axes.items()}
    require(
        0 < math.prod(map(len, axes.values())) <= MAX_JOBS,
        f"A sweep has from 1 to {MAX_JOBS} jobs. Check the values of {', '.join(axes)}.",
    )
    jobs = []
    for chosen in (dict(zip(axes, values, strict=True)) for values in product(*axes.values())):
        paths = {key: chosen[key] for key in chosen.keys() & overrides.values.keys()}
        own = {key: f"{key}={value}" for key, value in chosen.items() if key not in paths}
        unquoted = {key: value for key, text in own.items() if isinstance(value := parse_override(text).value(), str)}
        job = replace(overrides, arguments=[*shared, *own.values()], values=overrides.values | paths)
        jobs.append(Job(job, chosen | unquoted))
    return jobs


class Launcher:
    """The one that the `hydra/launcher` and `hydra.*` overrides describe."""

    def __init__(self, overrides: Overrides) -> None:
        given = overrides.only(_is_hydras).arguments
        require(
            not any(text.lstrip("+").startswith(("hydra.sweep.", "hydra.run.")) for text in given),
            "Name the sweep's folder with run_dir=FOLDER. Each job's is named after its settings.",
        )
        if any(text.startswith("hydra/launcher=submitit") for text in given):
            import_extra("hydra_plugins.hydra_submitit_launcher", "slurm")
        requeues = [f"hydra.launcher.max_num_timeout={MAX_REQUEUES}"] * ("hydra/launcher=submitit_slurm" in given)
        self._arguments, self._config_dir = [*QUIET_HYDRA, *requeues, *given], overrides.config_dir
        with hydra_context(self._config_dir) as search_path:
            launcher = compose("sweep", [*search_path, *self._arguments], return_hydra_config=True).hydra.launcher
        require(
            not launcher["_target_"].endswith("SlurmLauncher") or (shutil.which("sbatch") and shutil.which("srun")),
            "Slurm's sbatch and srun are not here. Run this on a login node, or use hydra/launcher=submitit_local.",
        )

    def launch(self, run: Callable[[Job], None], jobs: Sequence[Job], folder: Path) -> None:
        """`run` is called here or on another machine."""

        def run_numbered(config: Any) -> None:
            run(jobs[config.job])

        # The copy of the user's groups must be where the cluster's machines can see it.
        with hydra_context(self._config_dir, folder / ".conf") as search_path:
            hydra: Any = GlobalHydra.instance().hydra
            sweep = [f"hydra.sweep.dir={quoted(str(folder))}", f"job=range({len(jobs)})"]
            try:
                hydra.multirun("sweep", run_numbered, [*search_path, *self._arguments, *sweep])
            except RuntimeError as error:
                if not type(error).__module__.startswith("submitit."):
                    raise
                lines = [line for line in str(error).splitlines() if line.strip("- ")]
                said = "\n".join(lines if len(lines) <= 6 else [*lines[:3], "...", *lines[-2:]])
                raise UserError(f"A job was refused or killed. The launcher says:\n{said}") from error


def _is_hydras(key: str) -> bool:
    return key.startswith(("hydra.", "hydra/"))


def _values(sweep: Override, config_dir: Path | None) -> Iterable[str]:
    require(sweep.is_discrete_sweep(), f"{sweep.input_line} is a continuous range. List the values: key=a,b,c.")
    if isinstance(pattern := sweep.value(), Glob):  # Hydra's own listing would miss the user's options
        return pattern.filter(option_names(sweep.key_or_group, config_dir))
    return islice(sweep.sweep_string_iterator(), MAX_JOBS + 1)
