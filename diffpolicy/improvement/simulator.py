"""Improves a policy in a simulator: rounds of collecting and learning, and then a comparison with the source."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from diffpolicy.config.settings import ImproveConfig, RecordingSettings
from diffpolicy.data.windows import Batch, Observations
from diffpolicy.evaluation.report import check_env
from diffpolicy.evaluation.rollout import Episode, roll_out
from diffpolicy.evaluation.smoothness import roughness
from diffpolicy.evaluation.statistics import SIGNIFICANCE, compare, success_rate
from diffpolicy.improvement.corrections import imitated_frames, open_demonstrations
from diffpolicy.improvement.distillation import distil
from diffpolicy.improvement.experience import FRAMES_AT_ONCE, Examples, Experience, experience_of, joined
from diffpolicy.improvement.improver import Improver, Search
from diffpolicy.improvement.recordings import Recordings
from diffpolicy.improvement.retraining import Retraining, can_retrain
from diffpolicy.improvement.trials import Trials, joined_trials, trial_of
from diffpolicy.policy import Policy
from diffpolicy.policy.collecting import AS_IT_IS, SEEDS, STARTS, Collector
from diffpolicy.registry import ENVS
from diffpolicy.training.loggers import Record
from diffpolicy.utils.console import HEADING, log
from diffpolicy.utils.errors import require

ROUNDS, MAX_ROUNDS, ROUND_EPISODES = 10, 40, (20, 125)
CHOOSING = Search(samples=8, variants=4, smoothness=0.2, blend=0.5)
EXPLORING = Search(samples=4, variants=8, smoothness=0.3, free_bends=0.7, offset=0.8)  # for a source that always fails
GOOD_ENOUGH = 0.6  # the success rate from which there is no exploring
MIN_SCORE_SPREAD = 0.05  # among failures. Without it, offsets only destroy the few successes that there are
LAST_ROUND_STEPS = 4  # times the others'
DISTILLING_SHARE = 0.3  # of the critic's steps
MAX_ENVS_WITH_CAMERAS = 16  # each holds its episode's frames
ROUGHNESS_GOAL = 0.95  # of the source's, so that chance seldom leaves the result rougher
Kept = TypeVar("Kept")


class InSimulator:
    def __init__(
        self, config: ImproveConfig, source: Policy, run_settings: dict[str, Any], corrected: Sequence[dict[str, Any]]
    ) -> None:
        """`corrected` has the data settings of each recording whose takeovers the source has learnt."""
        env = (source.spec.env or {}) | {key: value for key, value in config.env.items() if value is not None}
        require(
            "name" in env,
            "This policy was trained without a simulator. Name one with env.name=NAME, or replace improve.episodes "
            "by data.path=DIR, with rollouts that a robot recorded.",
        )
        self.config, self.env, self._run_settings = config, ENVS.check(env), run_settings
        check_env(source.spec, self.env)
        self._retraining = None
        if can_retrain(config, source, run_settings):
            helped = [Recordings(RecordingSettings(**each), source) for each in corrected]
            demonstrations = open_demonstrations(config, source, run_settings)
            self._retraining = Retraining(source, demonstrations, run_settings, imitated_frames(source, helped))
        most, least = (math.ceil(config.improve.episodes / size) for size in ROUND_EPISODES)
        self.rounds = min(max(ROUNDS, least), most, MAX_ROUNDS)
        self._n_envs = min(config.eval.n_envs, MAX_ENVS_WITH_CAMERAS) if source.spec.cameras else config.eval.n_envs

    def start(self, source: Policy, earlier: dict[str, Any]) -> dict[str, Any]:
        """What later rounds must remember. `earlier` is that of the run which made the source."""
        episodes = self._evaluate(source)
        log.info(f"Source    {_describe(episodes)}")
        results = [[episode.seed, episode.score, episode.success] for episode in episodes]
        failures = [episode.score for episode in episodes if not episode.success]
        exploration = max(1 - (1 - len(failures) / len(episodes)) / GOOD_ENOUGH, 0)
        if self._retraining or (exploration and np.std(failures) <= MIN_SCORE_SPREAD):
            exploration = 0.0
        if exploration:
            log.info("Explores  beyond the policy's own samples, since it often fails, and distils what works")
        earlier = {key: value for key, value in earlier.items() if key != "evidence"}  # a robot's, of other policies
        return earlier | {"source": results, "source_roughness": roughness(episodes), "exploration": exploration}

    def run_round(self, number: int, improver: Improver, notes: dict[str, Any]) -> Record:
        total, known, improver.candidate = self.config.improve.episodes, improver.episodes, None
        used, count = number * total // self.rounds, number * total // self.rounds - (number - 1) * total // self.rounds
        seeds = [SEEDS[(self.config.seed * 1_000_003 + known + n) % len(SEEDS)] for n in range(count)]
        if self._retraining:
            episodes = self._retrain(self._retraining, improver, seeds)
        else:
            episodes = self._fit_critic(improver, seeds, notes, is_last=number == self.rounds)
        log.info(f"Round {number:<3} {_describe(episodes)}")
        success, score = np.mean([(episode.success, episode.score) for episode in episodes], axis=0).tolist()
        return {"episodes": used, "success": success, "score": score, "roughness": roughness(episodes)}

    def _retrain(self, retraining: Retraining, improver: Improver, seeds: Sequence[int]) -> list[Episode]:
        earlier = improver.trials or retraining.first_trials()
        episodes, trials = self._collect(improver.policy, seeds, _trial, Collector(starts=earlier[STARTS]))
        improver.trials = joined_trials([earlier, *trials])
        improver.policy = retraining.retrained(improver.policy, improver.trials, self.config.improve.steps)
        return episodes

    def _fit_critic(
        self, improver: Improver, seeds: Sequence[int], notes: dict[str, Any], is_last: bool
    ) -> list[Episode]:
        with _at_full_noise(improver.policy):
            episodes, parts = self._collect(improver.policy, seeds, _experience, AS_IT_IS)
        experience, examples = joined([part[0] for part in parts]), joined([part[1] for part in parts])
        improver.add([experience])
        if notes["source_roughness"]:
            excess = roughness(episodes) / (ROUGHNESS_GOAL * notes["source_roughness"])
            improver.weigh_smoothness(float(np.clip(excess**2, 0.7, 1.5)))
        search = (
            EXPLORING._replace(offset=EXPLORING.offset * notes["exploration"]) if notes["exploration"] else CHOOSING
        )
        steps = self.config.improve.steps
        improver.learn(search, steps * (LAST_ROUND_STEPS if is_last else 1))
        if notes["exploration"]:
            assert improver.learner and improver.experience
            advantages = improver.learner.long_advantages(improver.experience)[-len(experience.states) :]
            distil(improver.policy, examples, advantages, self._run_settings, math.ceil(DISTILLING_SHARE * steps))
        return episodes

    def judge(self, policy: Policy, notes: dict[str, Any]) -> dict[str, Any]:
        ours, theirs = self._evaluate(policy), [Episode(*result) for result in notes["source"]]
        differences, ratio = compare(ours, theirs), roughness(ours) / (notes["source_roughness"] or math.inf)
        gains = (each.estimate.mean > 0 and each.p_value < SIGNIFICANCE for each in differences.values())
        is_better = differences["success"].estimate.mean >= 0 and any(gains)
        log.info(f"\nImproved minus source, on the {len(ours)} development seeds from {ours[0].seed}", extra=HEADING)
        log.info(
            f"Success   {differences['success'].describe('+.1%')}\nScore     {differences['score'].describe('+.3f')}"
        )
        log.info(f"Roughness {ratio:.2f} of the source's")
        if is_better and ratio > 1:
            log.warning(
                "The improved policy is rougher than its source. Watch it in eval's videos before a robot runs it."
            )
        if not is_better:
            log.warning(
                "The source was not beaten by more than noise, so this run keeps its policy. Improve this run again to "
                "add experience, or raise eval.episodes to detect a smaller gain."
            )
        return {
            "kept_source": not is_better,
            "episodes": self.config.improve.episodes,
            "source_success_rate": success_rate([episode.success for episode in theirs]).mean,
            "success_rate": success_rate([episode.success for episode in ours]).mean,
            "roughness_ratio": ratio,
            "differences": {name: asdict(difference) for name, difference in differences.items()},
        }

    def _evaluate(self, policy: Policy) -> list[Episode]:
        settings = self.config.eval
        seeds = range(settings.seed, settings.seed + settings.episodes)
        return roll_out(policy, self.env, seeds, settings.n_envs, settings.processes)

    def _collect(
        self, policy: Policy, seeds: Sequence[int], encode: Callable[[Policy, Episode], Kept], collector: Collector
    ) -> tuple[list[Episode], list[Kept]]:
        by_seed = {}

        def keep(episode: Episode) -> None:
            by_seed[episode.seed] = encode(policy, episode)
            episode.observations.clear()

        sizes = self._n_envs, self.config.eval.processes
        episodes = roll_out(policy, self.env, seeds, *sizes, on_finished=keep, keeps_steps=True, collector=collector)
        return episodes, [by_seed[seed] for seed in seeds]


@contextmanager
def _at_full_noise(policy: Policy) -> Iterator[None]:
    """A critic can only learn from chunks that differ."""
    usual, policy.process.noise_scale = policy.process.noise_scale, 1.0
    try:
        yield
    finally:
        policy.process.noise_scale = usual


def _until_success(policy: Policy, episode: Episode) -> tuple[int, Callable[[Tensor], Observations]]:
    """How many frames count, and what gives the policy's prepared observations at any waypoint."""
    length = next((n for n, outcome in enumerate(episode.outcomes, 1) if outcome.success), len(episode.outcomes))
    stride = policy.spec.policy.waypoint_stride
    kinds, steps = policy.spec.modalities, episode.observations[:length:stride]
    prepared = {
        key: kind.prepare(torch.from_numpy(np.stack([step[key] for step in steps]))) for key, kind in kinds.items()
    }

    def observe(frames: Tensor) -> Observations:
        history = (frames[:, None] // stride + torch.arange(1 - policy.spec.policy.history_steps, 1)).clamp(min=0)
        return {key: values[history[:, -kinds[key].steps :]] for key, values in prepared.items()}

    return length, observe


def _trial(policy: Policy, episode: Episode) -> Trials:
    (length, observe), stride = _until_success(policy, episode), policy.spec.policy.waypoint_stride
    actions, batches = torch.tensor(np.array(episode.actions), dtype=torch.float32), []
    for frames in torch.arange(0, length, stride).split(FRAMES_AT_ONCE):
        wanted = frames[:, None] + stride * (torch.arange(policy.horizon) - policy.first_action)
        known = wanted.clamp(0, len(actions) - 1)
        batches.append(Batch({}, {}, actions[known], known == wanted, {}, others=observe(frames)))
    return trial_of(policy, batches, bool(episode.success))


def _experience(policy: Policy, episode: Episode) -> tuple[Experience, Examples]:
    length, observe = _until_success(policy, episode)
    actions = torch.tensor(np.array(episode.actions[:length]), dtype=torch.float32)
    scores = torch.tensor([float(outcome.score) for outcome in episode.outcomes[:length]])
    return experience_of(policy, observe, actions, scores, bool(episode.success))


def _describe(episodes: Sequence[Episode]) -> str:
    success, score = np.mean([(episode.success, episode.score) for episode in episodes], axis=0)
    return f"success {success:.1%}  score {score:.3f}  roughness {roughness(episodes):.3g}  in {len(episodes)} episodes"
