"""Improves a policy from a robot's recordings, in one round: corrections fine-tune it, and outcomes fit a critic."""

from typing import Any

import torch

from diffpolicy.config.settings import ImproveConfig, RecordingSettings
from diffpolicy.improvement.corrections import fine_tune, imitated_frames, open_demonstrations
from diffpolicy.improvement.experience import Experience
from diffpolicy.improvement.improver import Improver, Search
from diffpolicy.improvement.recordings import Recordings
from diffpolicy.policy import Policy
from diffpolicy.training.loggers import Record
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import require
from diffpolicy.utils.text import counted

SEARCH = Search(samples=8, variants=1, smoothness=0.8, free_bends=0.7)  # only chunks like the recorded ones
MIN_OUTCOMES = 3  # of each kind
FOLDS = 3


class FromRobot:
    rounds = 1

    def __init__(
        self,
        config: ImproveConfig,
        source: Policy,
        run_settings: dict[str, Any],
        earlier: dict[str, Any],
        experience: Experience | None,
    ) -> None:
        """`earlier` and `experience` come from the run that made the source, if that was an improvement too."""
        self.config, self._run_settings = config, run_settings
        self._new = new = Recordings(config.data, source)
        self._fingerprints = {episode: new.dataset.fingerprints[episode] for episode in new.episodes}
        known = set(earlier.get("learnt", ()))
        unseen = {episode for episode, fingerprint in self._fingerprints.items() if fingerprint not in known}
        self._corrects = bool(unseen.intersection(new.corrected))
        self._judged = [episode for episode in new.outcomes if self._corrects or episode in unseen]
        outcomes = [new.outcomes[episode] for episode in self._judged]
        log.info(
            f"Outcomes  {sum(outcomes)} of {len(outcomes)} succeeded; {counted(len(new.corrected), 'takeover')} apart"
        )
        outcomes += experience.successes.tolist() if experience and not self._corrects else []
        self._fits_critic = bool(self._judged) and min(outcomes.count(True), outcomes.count(False)) >= MIN_OUTCOMES
        require(unseen, f"This policy has learnt from every episode in {config.data.path}. Record new ones with it.")
        require(
            self._corrects or self._fits_critic,
            f"There is too little to learn from in {config.data.path}. It needs frames with `intervention`, or at "
            f"least {MIN_OUTCOMES} successes and {MIN_OUTCOMES} failures by the key `success` or `next.success`; it "
            f"has {outcomes.count(True)} and {outcomes.count(False)}. Record more, and mark each episode's outcome, "
            "or name the successes with data.successes.",
        )
        if self._corrects:
            lacking = [key for key in source.spec.labels if key not in new.dataset.source.keys]
            require(not lacking, f"This policy learns from the labels {lacking}, which the corrections must have too.")
            self._demonstrations = open_demonstrations(config, source, run_settings)
            self._earlier = [each for each in earlier.get("corrections", ()) if each["path"] != config.data.path]
            others = [Recordings(RecordingSettings(**each), source) for each in self._earlier]
            self._corrections = imitated_frames(source, [*others, new])

    def start(self, source: Policy, earlier: dict[str, Any]) -> dict[str, Any]:
        return dict(earlier)

    def run_round(self, number: int, improver: Improver, notes: dict[str, Any]) -> Record:
        new, config = self._new, self.config
        record: Record = {"episodes": len(new.episodes), "corrected": len(new.corrected)}
        if self._corrects:
            data = self._demonstrations, self._corrections, new
            improver.policy = fine_tune(config, improver.policy, self._run_settings, *data)
            improver.experience, notes["corrections"] = None, [*self._earlier, config.data.model_dump(mode="json")]
        if self._judged:
            improver.add(new.experience(improver.policy, self._judged))
            record["success"] = sum(new.outcomes[episode] for episode in self._judged) / len(self._judged)
        if self._fits_critic:
            improver.learn(SEARCH, config.improve.steps)
            record["held_out_auc"] = _held_out_auc(improver, -(-config.improve.steps // 2))
        notes["learnt"] = sorted({*notes.get("learnt", ()), *self._fingerprints.values()})
        notes["result"] = record
        return record

    def judge(self, policy: Policy, notes: dict[str, Any]) -> dict[str, Any]:
        if (auc := notes["result"].get("held_out_auc")) is not None:
            log.info(
                f"\nCritic    midway through held-out episodes, it ranks a success over a failure in {auc:.0%} of pairs"
            )
            log.info(
                "Chance is 50%. More shows that it can tell good states from bad ones. It does not show that the "
                "chunks which it picks are better."
            )
        log.warning(
            "Nothing here shows that this policy beats its source. Record trials of both, for `inspect --compare`."
        )
        return {"kept_source": False, **notes["result"]}


def _held_out_auc(improver: Improver, steps: int) -> float:
    """Cross-validated, at the same step of every episode, since a success's shorter length would give it away."""
    experience = improver.experience
    assert experience
    lengths, successes = experience.lengths, experience.successes
    frames = experience.ends + 1 - lengths + (lengths[successes].median() // 2).minimum(lengths - 1)
    folds, wins = successes.argsort(stable=True).argsort() % FOLDS, []
    for fold in range(FOLDS):
        learner = improver.new_learner(rest := experience.of_episodes(folds != fold))
        learner.fit_value(rest, steps)
        values, succeeded = learner.values(experience.states[frames[folds == fold]]), successes[folds == fold]
        wins.append((values[succeeded][:, None] - values[~succeeded]).sign().flatten())
    return (1 + float(torch.cat(wins).mean())) / 2
