"""The command to train on a dataset, leaving out what is broken."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from diffpolicy.data.selection import is_broken_sensor
from diffpolicy.data.source import episode_numbers
from diffpolicy.inspection.scan import Scan
from diffpolicy.utils.commands import command_line
from diffpolicy.utils.text import counted, printable

MAX_EPISODES_IN_A_COMMAND = 5000
DEAD_CAMERA = 0.9  # of an episode's frames
PLAIN_KEY = re.compile(r"(?!(null|true|false|inf|nan)\Z)[a-z_][\w./-]*", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class TrainingPlan:
    """What can be trained on."""

    obs_keys: list[str] = field(default_factory=list)
    bad_episodes: set[int] = field(default_factory=set)
    error: str = ""
    """Why nothing can be trained on, or empty."""


def plan_training(scan: Scan) -> TrainingPlan:
    """Leaves out an observation that is broken in most episodes, and otherwise the episodes that are broken."""
    if scan.selection_error:
        action_can_be_named = not scan.action_keys and scan.vectors
        return TrainingPlan(error="" if action_can_be_named else scan.selection_error)
    count = len(scan.source.episode_lengths)
    usable_keys = [key for key in scan.obs_keys if not _is_mostly_broken(scan, key)]
    obs_keys = usable_keys if set(usable_keys) - scan.texts.keys() else scan.obs_keys
    refused = set().union(*(scan.unusable(key) for key in scan.action_keys + obs_keys))
    lost = scan.lost(scan.action_keys + obs_keys)
    if len(lost) == count:
        error = "Every episode has an action or observation that is unreadable or not finite. Repair them."
        return TrainingPlan(error=error)
    spoilt = set().union(*scan.failed_recordings.values(), *(_bad_camera_episodes(scan, key) for key in obs_keys))
    return TrainingPlan(obs_keys, refused | spoilt if len(lost | spoilt) < count else refused)


def _is_mostly_broken(scan: Scan, key: str) -> bool:
    lengths, gaps = scan.source.episode_lengths, scan.source.gaps.get(key, {})
    declared = scan.unusable(key) & gaps.keys()
    found = scan.unusable(key) - declared
    for fault in scan.cameras[key].faults if key in scan.cameras else ():
        if fault.kind != "stalling" and fault.frames >= DEAD_CAMERA * lengths[fault.episode]:
            found.add(fault.episode)
    checked = scan.probed if key in scan.sensor_keys else {span.episode for span in scan.spans}
    return len(declared) / len(lengths) + len(found) / len(checked) > 0.5


def _bad_camera_episodes(scan: Scan, key: str) -> set[int]:
    """A fault that most episodes share is for the user to judge: it may be how this camera sees this task."""
    faults = [fault for fault in scan.cameras[key].faults if fault.is_serious] if key in scan.cameras else []
    counts = Counter(fault.kind for fault in faults)
    return {fault.episode for fault in faults if counts[fault.kind] <= len(scan.probed) / 2}


def train_commands(location: str, scan: Scan, plan: TrainingPlan) -> dict[str, str]:
    """Caption -> command."""
    # The command line reads null as no path, and takes quotes off.
    settings = {"data.path": f"./{location}" if location == "null" or location.startswith(("'", '"')) else location}
    task = scan.source.simulator
    rollouts = {"With rollouts in its simulator": _shell_command({"task": task} | settings)} if task else {}
    if plan.error:
        return rollouts
    if not scan.action_keys:
        return {
            "To train on it, with the action's key for KEY": _shell_command(settings | {"data.action_keys": "[KEY]"}),
            "Or, to take a key's next value as the action": _shell_command(settings | {"data.action_from": "[KEY]"}),
        }
    keys = {"data.obs_keys": _key_list(plan.obs_keys), "data.action_keys": _key_list(scan.action_keys)}
    broken_keys = [key for key in scan.obs_keys if key not in plan.obs_keys]
    unopened = [key for key in scan.source.gaps if key not in scan.obs_keys and is_broken_sensor(scan.source, key)]
    if left_out := [f"'{printable(key)}'" for key in broken_keys + unopened]:
        settings["data.obs_keys"] = keys["data.obs_keys"]
    caption = "To train on it"
    if plan.bad_episodes:
        bad = [n for episode, n in enumerate(episode_numbers(scan.source)) if episode in plan.bad_episodes]
        broken = counted(len(plan.bad_episodes), "broken episode")
        if len(bad) > MAX_EPISODES_IN_A_COMMAND:
            caption = f"Once you have repaired {broken}, to train on it"
        else:
            settings["data.exclude"] = f"[{','.join(map(str, bad))}]"
            left_out.append(broken)
    caption += f", without {' and '.join(left_out)}" if left_out else ""
    return {
        caption: _shell_command(settings),
        "The same, with the keys spelt out to edit": _shell_command(settings | keys),
    } | rollouts


def _shell_command(settings: dict[str, str]) -> str:
    """A character that cannot be shown stands inside single quotes here, and becomes the shell's escape for it."""
    return "".join(
        c if c.isprintable() else "'$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)) + "''"
        for c in command_line("train", **settings)
    )


def _key_list(keys: Sequence[str]) -> str:
    """In Hydra's grammar, where backslashes are doubled before an interpolation, and again before a quote."""

    def quoted(key: str) -> str:
        key = re.sub(r"(\\*)\$\{", r"\1\1\\${", key)
        return '"' + re.sub(r'(\\*)("|\Z)', lambda m: 2 * m[1] + (m[2] and '\\"'), key) + '"'

    return f"[{','.join(key if PLAIN_KEY.fullmatch(key) else quoted(key) for key in keys)}]"
