"""Measures a policy during training: its held-out loss, and its rollouts or else its held-out action errors."""

from dataclasses import dataclass
from pathlib import Path

import torch

from diffpolicy.config.settings import TrainConfig
from diffpolicy.data.dataset import Dataset
from diffpolicy.data.windows import Windows
from diffpolicy.evaluation.offline import action_errors, evaluate_offline, training_sample
from diffpolicy.evaluation.report import Report, evaluate_rollouts
from diffpolicy.policy import Policy
from diffpolicy.policy.datasets import loss_batch
from diffpolicy.training.batches import Purpose, generator_for
from diffpolicy.training.checkpoints import step_name
from diffpolicy.training.distributed import Distributed
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import memory_errors_as_user_errors

MAX_WINDOWS = 2048


@dataclass
class Validator:
    config: TrainConfig
    dataset: Dataset
    held_out: Windows | None
    distributed: Distributed
    trained: Windows | None = None
    """A sample of the training episodes, read at the first offline evaluation."""

    @memory_errors_as_user_errors("Resume with a lower eval.n_envs, or a higher train.accumulation.")
    def __call__(self, policy: Policy, step: int, run_dir: Path) -> tuple[dict[str, float], Report | None]:
        """Every process calls it. Rank 0 gets all the results."""
        config, results, report = self.config, {}, None
        self.distributed.broadcast_buffers(policy)
        if self.held_out:
            results["val_loss"] = self._loss(policy, self.held_out)
        if config.env and config.eval.episodes:
            folder, share = run_dir / "rollouts" / step_name(step), self.distributed.share_rollouts
            if report := evaluate_rollouts(policy, config.env, folder, config.eval, share=share):
                results |= {"score": report.score.mean, "success": report.success.mean}
        elif self.held_out and not config.env and self.distributed.is_main:
            self.trained = self.trained or training_sample(policy, self.dataset, self.dataset.training)
            folder = run_dir / "offline" / step_name(step)
            offline = evaluate_offline(policy, self.dataset, self.held_out, folder, self.trained)
            results |= offline.summary()
            if step == config.train.steps:
                log.info(f"\n{offline.describe()}\n")
        return results, report

    def log_starting_error(self, policy: Policy) -> None:
        if self.held_out and self.distributed.is_main:
            errors = action_errors(policy, self.dataset, self.held_out)
            log.info("Step 0:  " + "  ".join(f"{name} {value:.3f}" for name, value in errors.items()))

    @torch.no_grad()
    def _loss(self, policy: Policy, windows: Windows) -> float:
        """On the same windows and noise every time."""
        train, total = self.config.train, 0.0
        generator = generator_for(self.config.seed, Purpose.VALIDATION)
        chosen = torch.randperm(len(windows), generator=generator)[:MAX_WINDOWS]
        for indices in chosen.split(train.batch_size):
            if micro_batches := self.distributed.micro_batches(len(indices), train.accumulation):
                batch = loss_batch(policy, windows, indices, slice(micro_batches[0].start, micro_batches[-1].stop))
                batch, start = policy.preprocessor.transform_batch(batch, generator), generator.get_state()
                for rows in micro_batches:
                    loss = policy.compute_loss(batch, generator.set_state(start), rows, mask_padding=train.mask_padding)
                    total += len(indices) * loss.item()
        return self.distributed.all_reduce(total)[0] / len(chosen)
