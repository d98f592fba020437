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
    seconds, share = 60 * config.train.minutes, config.train.frozen_share
    changes = {"steps": 10**9, "ignore_distractors": False}  # finding those is slow, and swapping them is not
    endless = config.model_copy(update={"train": config.train.model_copy(update=changes)})
    trainer = Trainer(endless, deepcopy(policy), windows, distributed)
    pace = _pace(trainer)
    if trainer.frozen:
        encoding = pace * trainer.encoding_work
        seconds = max(seconds - encoding, seconds / 2)
        trainer.state.step, trainer.frozen.are_encoded = trainer.frozen_after, True  # any features take as long
        pace += share * (_pace(trainer) - pace)
    steps, pace = distributed.broadcast((max(1, round(float(f"{seconds / pace:.2g}"))), pace))
    log.info(f"Chose     train.steps={steps}: {config.train.minutes:g} minutes at {1 / pace:.1f} steps a second")
    return steps


def _pace(trainer: Trainer) -> float:
    """The seconds that a step takes."""
    batches, seconds = prefetch(trainer.load_batch, trainer.state.step, trainer.feed.workers), []
    with closing(batches), progress("Timing steps", ROUNDS) as advance:
        for _ in range(ROUNDS):
            started = time.perf_counter()
            for _ in range(STEPS_PER_ROUND):
                trainer.train_step(next(batches))
            next(trainer.policy.parameters()).sum().item()  # waits for a GPU
            seconds.append((time.perf_counter() - started) / STEPS_PER_ROUND)
            advance()
    return statistics.median(seconds)
