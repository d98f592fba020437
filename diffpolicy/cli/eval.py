"""`diffpolicy eval`"""

from collections.abc import Sequence

import yaml

from diffpolicy.cli.help import cfg_flags
from diffpolicy.cli.output import say
from diffpolicy.config.compose import Overrides, eval_config


def run(arguments: Sequence[str]) -> None:
    flags = cfg_flags(arguments)
    config = eval_config(Overrides.parse([argument for argument in arguments if argument not in flags]))
    if flags:
        print(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))
    else:
        from diffpolicy.evaluation.run import evaluations  # late, so that a misspelt setting does not wait for torch

        for result in evaluations(config):
            say(result.summary)
