"""`diffpolicy improve`"""

from collections.abc import Sequence

import yaml

from diffpolicy.cli.help import cfg_flags
from diffpolicy.cli.output import say
from diffpolicy.config.compose import Overrides
from diffpolicy.improvement.settings import improve_config


def run(arguments: Sequence[str]) -> None:
    flags = cfg_flags(arguments)
    config = improve_config(Overrides.parse([argument for argument in arguments if argument not in flags]))
    if flags:
        print(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))
    else:
        from diffpolicy.improvement.run import improve  # late, so that a misspelt setting does not wait for torch

        say(improve(config).summary)
