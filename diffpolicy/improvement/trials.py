"""Episodes as retraining keeps them. The encoders stay as they are, so a frame is kept as its features.

Axes: E episodes, G joined features.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from diffpolicy.data.windows import Batch, Observations, Windows
from diffpolicy.improvement.experience import FRAMES_AT_ONCE
from diffpolicy.policy import Policy
from diffpolicy.policy.collecting import STARTS

Trials = dict[str, Tensor]
"""Episodes end to end: `STARTS` (E,G) and `lengths` (E,), and for each window its `actions`, their `mask`, its
`vectors/KEY` as they were observed and the other keys' `features/KEY`. A failure has a start and no windows."""


def joined_trials(parts: Sequence[Trials]) -> Trials:
    return {key: torch.cat([each[key] for each in parts]) for key in parts[0]}


@torch.no_grad()
def trial_of(policy: Policy, batches: Iterable[Batch], success: bool) -> Trials:
    """One episode, from its windows in order."""
    parts = []
    for batch in batches:
        encoded = policy.encode_obs(batch.obs)
        part = {"actions": batch.actions, "mask": batch.action_mask, STARTS: policy.encoder.join(encoded.features)}
        part |= {f"vectors/{key}": values for key, values in encoded.stages[0].items()}
        part |= {f"features/{key}": values for key, values in encoded.features.items() if key not in encoded.stages[-1]}
        parts.append({key: values.cpu() for key, values in part.items()})
        if not success:
            break
    whole = joined_trials(parts)
    length = len(whole["actions"]) * success
    windows = {key: values[:length] for key, values in whole.items()}
    return windows | {STARTS: whole[STARTS][:1], "lengths": torch.tensor([length])}


def trial_in(policy: Policy, windows: Windows, indices: Tensor, success: bool = True) -> Trials:
    """Of one episode's `indices`, only every `waypoint_stride`th counts."""
    parts = indices[:: policy.spec.policy.waypoint_stride].split(FRAMES_AT_ONCE)
    return trial_of(policy, map(windows.batch, parts), success)


def of_episodes(trials: Trials, is_kept_E: Tensor) -> Trials:
    """The others keep only their starts."""
    windows = _rows(trials, is_kept_E.repeat_interleave(trials["lengths"]))
    return trials | windows | {"lengths": trials["lengths"] * is_kept_E}


def batch_of(trials: Trials, rows: Tensor | slice, device: torch.device | str = "cpu") -> tuple[Batch, Observations]:
    """Those windows, and the features of what they observe besides vectors."""
    windows = {key: values.to(device) for key, values in _rows(trials, rows).items()}
    vectors, features = (
        {key.removeprefix(prefix): values for key, values in windows.items() if key.startswith(prefix)}
        for prefix in ("vectors/", "features/")
    )
    return Batch(vectors, {}, windows["actions"], windows["mask"], {}), features


def _rows(trials: Trials, rows: Tensor | slice) -> Trials:
    return {key: values[rows] for key, values in trials.items() if key not in (STARTS, "lengths")}
