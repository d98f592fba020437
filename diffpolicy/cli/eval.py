"""`diffpolicy eval`"""

from collections.abc import Sequence

import yaml

from diffpolicy.cli.help import cfg_flags
from diffpolicy.config.compose import Overrides
from diffpolicy.evaluation.run import eval_config, evaluate


def run(arguments: Sequence[str]) -> None:
    flags = cfg_flags(arguments)
    config = eval_config(Overrides.parse([argument for argument in arguments if argument not in flags]))
    if flags:
        print(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False))
    else:
        evaluate(config)
