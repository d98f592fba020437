"""Turns `train.minutes` into steps, by timing a few. The run saves the steps, so a resume needs no clock."""

import statistics
import time
from contextlib import closing
from copy import deepcopy

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.windows import Windows
from diffpolicy.policy import Policy
from diffpolicy.training.distributed import Distributed
from diffpolicy.training.feed import prefetch
from diffpolicy.training.trainer import Trainer
from diffpolicy.utils.console import log, progress

ROUNDS, STEPS_PER_ROUND = 5, 6  # the median round leaves out the first, which warms up


def steps_within_budget(config: TrainConfig, policy: Policy, windows: Windows, distributed: Distributed) -> int:
    """Trains a copy of `policy`. Every process calls it, and all get rank 0's answer."""
    assert config.train.minutes
    trainer, seconds = Trainer(config, deepcopy(policy), windows, distributed), []
    batches = prefetch(trainer.load_batch, 0, trainer.feed.workers)
    with closing(batches), progress("Timing steps", ROUNDS) as advance:
        for _ in range(ROUNDS):
            started = time.perf_counter()
            for _ in range(STEPS_PER_ROUND):
                trainer.train_step(next(batches))
            next(trainer.policy.parameters()).sum().item()  # waits for a GPU
            seconds.append((time.perf_counter() - started) / STEPS_PER_ROUND)
            advance()
    pace = distributed.broadcast(statistics.median(seconds))
    steps = max(1, round(float(f"{60 * config.train.minutes / pace:.2g}")))
    log.info(f"Chose     train.steps={steps}: {config.train.minutes:g} minutes at {1 / pace:.1f} steps a second")
    return steps
