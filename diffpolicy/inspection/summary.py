"""What every view of a survey says."""

from typing import Any, NamedTuple

import numpy as np

from diffpolicy.data.keys import KeyInfo
from diffpolicy.inspection.survey import Survey
from diffpolicy.utils.text import counted, number


class KeyRow(NamedTuple):
    key: str
    kind: str
    shape: str
    dtype: str
    range: str
    use: str


def as_json(survey: Survey | None, problems: list[str]) -> dict[str, Any]:
    """Without a survey, for a dataset that does not open."""
    return {
        "format": survey.source.format if survey else None,
        "episodes": len(survey.source.episode_lengths) if survey else 0,
        "frames": survey.frames if survey else 0,
        "keys": {
            key: {"shape": [int(side) for side in info.shape], "dtype": _dtype(info), "kind": info.kind}
            for key, info in (survey.source.keys if survey else {}).items()
        },
        "problems": problems,
    }


def overview(survey: Survey) -> dict[str, str]:
    source, lengths = survey.source, survey.source.episode_lengths
    shortest, longest = min(lengths, default=0), max(lengths, default=0)
    each = f"{shortest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
    facts = {"Format": source.format, "Episodes": f"{len(lengths):,}, of {each} frames", "Frames": f"{survey.frames:,}"}
    if source.fps:
        facts["Frames"] += f" at {source.fps:.4g} fps, {_duration(survey.frames / source.fps)}"
    if source.masks:
        facts["Masks"] = ", ".join(f"{name} ({len(episodes)})" for name, episodes in source.masks.items())
    if survey.frames_read < survey.frames:
        facts["Checked"] = f"{survey.frames_read:,} frames, evenly spread; --all reads every one"
    return facts


def key_rows(survey: Survey) -> list[KeyRow]:
    """Actions, then observations, then the rest."""
    uses = dict.fromkeys(survey.action_keys, "action") | dict.fromkeys(survey.obs_keys, "observation")
    uses |= {key: f"no: {reason}" for key, reason in survey.skipped.items()}
    infos = {key: survey.source.keys[key] for key in [*uses, *survey.source.keys]}
    return [
        KeyRow(
            key, info.kind, "x".join(map(str, info.shape)) or "1", _dtype(info), _range(survey, key), uses.get(key, "")
        )
        for key, info in infos.items()
    ]


def _dtype(info: KeyInfo) -> str:
    return "str" if info.kind == "text" else info.dtype.name


def _range(survey: Survey, key: str) -> str:
    if key in survey.texts:
        return counted(len(survey.texts[key]), "text")
    low, high = survey.picture_ranges.get(key, (np.nan, np.nan))
    if columns := survey.vectors.get(key):
        low, high = np.fmin.reduce(columns.low), np.fmax.reduce(columns.high)
    return "" if np.isnan(low) else f"{number(low)} to {number(high)}"


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
    return f"{seconds / size:.1f} {unit}"
