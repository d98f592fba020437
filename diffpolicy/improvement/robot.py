"""Improves a policy from a robot's recordings, in one round.

Corrections fine-tune it. Outcomes judge the last candidate for its place, and make the next.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from diffpolicy.config.settings import ImproveConfig, RecordingSettings
from diffpolicy.data.outcomes import CANDIDATE, EXPLORING
from diffpolicy.improvement.corrections import fine_tune, imitated_frames, open_demonstrations
from diffpolicy.improvement.evidence import Evidence
from diffpolicy.improvement.improver import Improver, Search
from diffpolicy.improvement.recordings import Recordings
from diffpolicy.improvement.retraining import Retraining, can_retrain
from diffpolicy.improvement.trials import joined_trials
from diffpolicy.policy import Policy
from diffpolicy.policy.collecting import is_candidate
from diffpolicy.training.loggers import Record
from diffpolicy.utils.console import log
from diffpolicy.utils.errors import require
from diffpolicy.utils.text import counted

SEARCH = Search(samples=8, variants=1, smoothness=0.8, free_bends=0.7)  # only chunks like the recorded ones
MIN_OUTCOMES = 3  # of each kind, for a critic


class FromRobot:
    rounds = 1

    def __init__(
        self, config: ImproveConfig, improver: Improver, run_settings: dict[str, Any], earlier: dict[str, Any]
    ) -> None:
        """`earlier` and the improver's experience come from the source's run, if that was an improvement too."""
        self.config, self._run_settings, source = config, run_settings, improver.policy
        self._new = new = Recordings(config.data, source)
        self._fingerprints = {episode: new.dataset.fingerprints[episode] for episode in new.episodes}
        known = set(earlier.get("learnt", ()))
        self._unseen = {episode for episode, fingerprint in self._fingerprints.items() if fingerprint not in known}
        self._corrects = bool(self._unseen.intersection(new.corrected))
        self._judged = [episode for episode in new.outcomes if self._corrects or episode in self._unseen]
        outcomes = [new.outcomes[episode] for episode in self._judged]
        log.info(
            f"Outcomes  {sum(outcomes)} of {len(outcomes)} succeeded; {counted(len(new.corrected), 'takeover')} apart"
        )
        outcomes += improver.experience.successes.tolist() if improver.experience and not self._corrects else []
        self._retrains = can_retrain(config, source, run_settings)
        has_both = min(outcomes.count(True), outcomes.count(False)) >= MIN_OUTCOMES
        self._learns = bool(self._judged) and (self._retrains or has_both)
        require(
            self._unseen, f"This policy has learnt from every episode in {config.data.path}. Record new ones with it."
        )
        require(
            self._corrects or self._learns,
            f"There is too little to learn from in {config.data.path}. It needs frames with `intervention`, or at "
            f"least {MIN_OUTCOMES} successes and {MIN_OUTCOMES} failures by the key `success` or `next.success`; it "
            f"has {outcomes.count(True)} and {outcomes.count(False)}. Record more, and mark each episode's outcome, "
            "or name the successes with data.successes.",
        )
        require(
            improver.candidate or not self._unseen & new.flagged(CANDIDATE),
            f"A candidate ran trials in {config.data.path}, and {config.checkpoint} has none. Set checkpoint to the "
            "run that they were collected with.",
        )
        if self._corrects or self._retrains:
            self._demonstrations = open_demonstrations(config, source, run_settings)
            self._earlier = [each for each in earlier.get("corrections", ()) if each["path"] != config.data.path]
            helped = [Recordings(RecordingSettings(**each), source) for each in self._earlier]
            helped += [new] if new.corrected else []
            lacking = [key for key in source.spec.labels if new.corrected and key not in new.dataset.source.keys]
            require(not lacking, f"This policy learns from the labels {lacking}, which the corrections must have too.")
            self._corrections = imitated_frames(source, helped)

    def start(self, source: Policy, earlier: dict[str, Any]) -> dict[str, Any]:
        return dict(earlier)

    def run_round(self, number: int, improver: Improver, notes: dict[str, Any]) -> Record:
        new, config, evidence = self._new, self.config, Evidence(**notes.get("evidence", {}))
        record: Record = {"episodes": len(new.episodes), "corrected": len(new.corrected)}
        if is_adopted := evidence.add(*self._plain_outcomes()):
            assert improver.candidate
            improver.policy = improver.candidate
        if self._corrects:
            data = self._demonstrations, self._corrections, new
            improver.begin_anew(fine_tune(config, improver.policy, self._run_settings, *data))
            evidence, notes["corrections"] = Evidence(), [*self._earlier, config.data.model_dump(mode="json")]
        if self._judged:
            record["success"] = sum(new.outcomes[episode] for episode in self._judged) / len(self._judged)
            self._learn(improver)
        notes["learnt"] = sorted({*notes.get("learnt", ()), *self._fingerprints.values()})
        notes["evidence"] = asdict(evidence)
        notes["result"] = {"kept_source": not (is_adopted or self._corrects)} | record
        if improver.candidate:
            of_source, of_candidate = evidence.more_trials()
            notes["result"]["more_trials"] = {"source": of_source, CANDIDATE: of_candidate * (1 + self._retrains)}
        return record

    def judge(self, policy: Policy, notes: dict[str, Any]) -> dict[str, Any]:
        result, evidence = {"kept_source": False} | notes["result"], Evidence(**notes.get("evidence", {}))
        if len(evidence.outcomes) > 1:
            tallies = ", ".join(f"{sum(each)} of {len(each)}" for each in evidence.outcomes)
            log.info(f"\nSuccess   of the first policy, then of each candidate: {tallies}; p = {evidence.p_value:.2g}")
        if self._corrects:
            log.warning("It has learnt the corrections, but only trials can show whether it beats its source.")
        elif result["kept_source"]:
            log.warning("The trials so far do not show a better policy, so this run keeps its source's.")
        elif evidence.adopted:
            log.info("Adopts    the candidate that you tried last")
        if more := result.get("more_trials"):
            without = f", and {more['source']} without it" * bool(more["source"])
            log.info(
                f"Next      a new candidate has learnt from these trials. To judge it, record about {more[CANDIDATE]} "
                f"more trials of this run with --collect (in a simulator, eval.collect=true){without}, and improve it."
            )
        return result

    def _plain_outcomes(self) -> tuple[list[bool], list[bool]]:
        """Of the policy's new trials that did not explore, and of its candidate's. One with a takeover has failed."""
        new, outcomes = self._new, self._new.outcomes | dict.fromkeys(self._new.corrected, False)
        plain = sorted(self._unseen.intersection(outcomes) - new.flagged(EXPLORING))
        tried = set(plain) if is_candidate(Path(str(self.config.checkpoint))) else new.flagged(CANDIDATE)
        return [outcomes[e] for e in plain if e not in tried], [outcomes[e] for e in plain if e in tried]

    def _learn(self, improver: Improver) -> None:
        policy, steps = improver.policy, self.config.improve.steps
        if self._retrains:
            retraining = Retraining(policy, self._demonstrations, self._run_settings, self._corrections)
            earlier = improver.trials or retraining.first_trials()
            improver.trials = joined_trials([earlier, *self._new.trials(policy, self._judged)])
            improver.candidate = retraining.retrained(improver.candidate or policy, improver.trials, steps)
        else:
            improver.add(self._new.experience(policy, self._judged))
            if self._learns:
                (learner := Improver(policy, improver.experience)).learn(SEARCH, steps)
                improver.candidate = learner.policy
