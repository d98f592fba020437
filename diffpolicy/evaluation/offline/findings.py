"""What an offline evaluation found, and what that means for putting the policy on a robot."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from diffpolicy.evaluation.offline.chunks import Errors
from diffpolicy.evaluation.offline.lag_model import Replay
from diffpolicy.utils.text import counted, listed

EARLY_STEPS = 8
MIN_SPEED, MAX_ROUGHNESS, MAX_BORDER_RATIO = 0.33, 1.5, 1.5  # on the lag model
MAX_OPEN_LOOP_ROUGHNESS = 2.0
MIN_IMPORTANCE = 1.02
MAX_SHARE_OF_AVERAGE = 0.9  # of the average plan's error
MIN_EPISODES = 3
BASELINES = {
    "hold_still": "hold still",
    "coast": "coast",
    "average_plan": "average",
    "nearest_neighbours": "neighbours",
}


class Pair(NamedTuple):
    policy: float
    demonstrations: float


@dataclass(frozen=True)
class OfflineReport:
    """In the robot's units."""

    labels: list[str]
    errors: dict[str, Errors]
    """Of `policy`, and of each of `BASELINES` that applies."""
    early_errors: dict[str, float]
    """Likewise, over the first `EARLY_STEPS`."""
    by_episode: dict[str, float]
    roughness: Pair
    """The mean absolute second difference within a chunk."""
    first_jump: Pair
    """From the recorded last command to a chunk's first."""
    importance: dict[str, float]
    """The factor by which the error over the whole horizon grows when an observation comes from another moment."""
    replay: Replay | None

    def summary(self) -> dict[str, float]:
        return {"action_error": self.errors["policy"].total, "hold_still_error": self.errors["hold_still"].total}

    def problems(self) -> dict[str, str]:
        """Reasons to keep it off the robot, by their kind."""
        found, replay = {}, self.replay
        # Coasting on the recorded commands is no fair rival: at first it beats any policy that looks at the world.
        if self.errors["policy"].total > self.errors["hold_still"].total:
            found["inaccurate"] = "It errs more than repeating the last command would."
        elif self.errors["policy"].total > MAX_SHARE_OF_AVERAGE * self.errors["average_plan"].total:
            found["inaccurate"] = "It errs about as much as always following the demonstrations' average plan would."
        ours, theirs = (replay.policy.roughness, replay.demonstrations.roughness) if replay else self.roughness
        if ours > theirs * (MAX_ROUGHNESS if replay else MAX_OPEN_LOOP_ROUGHNESS) > 0:
            found["rough"] = f"Its commands are {ours / theirs:.1f} times as rough as the demonstrations."
        if replay and (replay.border_ratio or 0) > MAX_BORDER_RATIO:
            found["jumps"] = f"It moves {replay.border_ratio:.1f} times as far between chunks as within them."
        if replay and replay.got_going < replay.starts:
            found["stalls"] = (
                f"It stayed put in {replay.starts - replay.got_going} of {counted(replay.starts, 'start')}."
            )
        elif replay and replay.policy.speed < MIN_SPEED * replay.demonstrations.speed:
            found["stalls"] = (
                f"It moves at {replay.policy.speed / replay.demonstrations.speed:.0%} of the demonstrated speed."
            )
        if max(self.importance.values()) < MIN_IMPORTANCE:
            found["blind"] = "It does as well with any observation shuffled, so it does not act on what it sees."
        return found

    def verdict(self) -> str:
        sentences = ["Not ready for the robot.", *self.problems().values()]
        if not self.problems():
            motion = "moves smoothly and gets going on a lag model" if self.replay else "its chunks are smooth"
            sentences = [f"Worth a careful trial on the robot: it beats holding still, and {motion}."]
            sentences.append("Only a trial can show that it does the task.")
            if unused := [key for key, factor in self.importance.items() if factor < MIN_IMPORTANCE]:
                sentences.append(f"It makes next to no use of {listed(unused)}.")
        if len(self.by_episode) < MIN_EPISODES:
            sentences.append(f"This rests on only {counted(len(self.by_episode), 'episode')}.")
        return " ".join(sentences)

    def describe(self) -> str:
        return "\n".join([*self._error_table(), "", *self._motion_lines(), f"\nVerdict   {self.verdict()}"])

    def as_json(self) -> dict[str, Any]:
        replay = self.replay and _plain(self.replay)
        return {
            **self.summary(),
            "columns": self.labels,
            **{name: errors._asdict() for name, errors in self.errors.items()},
            "early_errors": self.early_errors,
            "by_episode": self.by_episode,
            "roughness": self.roughness._asdict(),
            "first_jump": self.first_jump._asdict(),
            "importance": self.importance,
            "lag_model": replay,
            "problems": self.problems(),
            "verdict": self.verdict(),
        }

    def _error_table(self) -> Iterator[str]:
        errors = self.errors.values()
        rows = [*zip(self.labels, *(each.by_column for each in errors), strict=True)]
        rows.append(("All columns", *(each.total for each in errors)))
        rows.append((f"First {EARLY_STEPS} steps", *self.early_errors.values()))
        width = max(len(row[0]) for row in rows)
        yield f"{'Mean error':{width}}" + "".join(f"  {BASELINES.get(name, name):>10}" for name in self.errors)
        for label, *values in rows:
            yield f"{label:{width}}" + "".join(f"  {value:10.4g}" for value in values)

    def _motion_lines(self) -> Iterator[str]:
        worst = sorted(self.by_episode.items(), key=lambda item: -item[1])
        yield f"Episodes  worst first: {listed([f'{label} ({error:.3g})' for label, error in worst])}"
        yield "Shuffling " + ", ".join(f"{key}: error x{factor:.2f}" for key, factor in self.importance.items())
        yield "Chunks    roughness {:.3g} (demonstrations {:.3g})".format(*self.roughness) + (
            ", first action's jump {:.3g} ({:.3g})".format(*self.first_jump)
        )
        if replay := self.replay:
            ours, theirs = replay.policy, replay.demonstrations
            yield (
                f"Lag model speed {ours.speed:.3g} (demonstrations {theirs.speed:.3g}), "
                f"roughness {ours.roughness:.3g} ({theirs.roughness:.3g}), "
                f"reversals {ours.reversals:.1%} ({theirs.reversals:.1%}), "
                + (f"steps between chunks x{replay.border_ratio:.2f}, " if replay.border_ratio else "")
                + f"{replay.got_going} of {counted(replay.starts, 'start')} got going"
            )
            yield "          (closed loop on a linear model of the joints; all else is replayed as recorded)"


def _plain(value: Any) -> Any:
    return {name: _plain(each) for name, each in value._asdict().items()} if hasattr(value, "_asdict") else value
