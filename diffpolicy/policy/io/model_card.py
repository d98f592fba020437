"""The model card of a policy folder: `README.md`, in the form that the Hugging Face Hub shows.

A card is written once and afterwards only gains rows, so whatever its owner adds or edits stays.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path, PurePath

from diffpolicy.policy.policy import Policy
from diffpolicy.policy.spec import PolicySpec
from diffpolicy.utils.console import log
from diffpolicy.utils.files import staged, without_folders
from diffpolicy.utils.hub import is_downloaded
from diffpolicy.utils.text import number

Facts = Mapping[str, object]
"""Labels and plain values. Of a path, only the last part is shown."""

MAX_LISTED_COLUMNS = 64
RESULTS_HEADER = "| Evaluation | Result |"
RESULTS_TABLE = re.compile(rf"^{re.escape(RESULTS_HEADER)}[^\r\n]*(\r?\n\|[^\r\n]*)*", re.MULTILINE)

INTRODUCTION = """\
---
library_name: diffpolicy
pipeline_tag: robotics
tags:
- diffusion-policy
- robotics
---

# Diffusion Policy

Maps a robot's recent observations to its next actions. Load it with diffpolicy:

```python
import diffpolicy

agent = diffpolicy.load("path/to/this/folder").agent()  # or "hf://owner/name"
action = agent.act(observation)  # {key: array} for one time step
```
"""


def write_card(folder: Path, policy: Policy, facts: Facts) -> None:
    """Start the card of a new policy folder. `facts` say where the policy came from: its data, its steps."""
    (folder / "README.md").write_bytes(_new_card(policy, facts).encode())


def add_result(folder: Path, policy: Policy, conditions: Facts, measures: Facts) -> None:
    """Add a row to the card's results, unless it is there already.

    A downloaded policy is left alone, and a card that cannot be changed costs only a warning.
    """
    if is_downloaded(folder):
        return
    path, row = folder / "README.md", _row(_listed(conditions), _listed(measures))
    try:
        card = path.read_bytes().decode() if path.exists() else _new_card(policy, {})
        if row not in card:
            with staged(path.resolve()) as draft:
                draft.write_bytes(_with_result(card, row).encode())
    except OSError as error:
        log.warning(f"The result was not added to {path}: {error.strerror}.")
    except UnicodeDecodeError:
        log.warning(f"The result was not added to {path}. Save that file as UTF-8.")


def _with_result(card: str, row: str) -> str:
    newline = "\r\n" if "\r\n" in card else "\n"
    if table := RESULTS_TABLE.search(card):
        return card[: table.end()] + newline + row + card[table.end() :]
    section = f"\n## Measured results\n\n{RESULTS_HEADER}\n| --- | --- |\n{row}\n"
    return card + ("" if card.endswith("\n") else newline) + section.replace("\n", newline)


def _new_card(policy: Policy, facts: Facts) -> str:
    spec, settings = policy.spec, policy.spec.policy
    keys = [(_code(key), _code(kind.shape), _text(kind.summary)) for key, kind in spec.modalities.items()]
    parts = {
        "Denoiser": spec.denoiser,
        "Camera encoder": policy.encoder.camera_encoders and spec.encoder,
        "Process": spec.process,
    }
    design = [(label, _component(part)) for label, part in (parts | {"Simulator": spec.env}).items() if part]
    if transforms := [_code(transform["name"]) for transform in spec.transforms.values() if transform]:
        design.append(("Transforms", ", ".join(transforms)))
    if spec.labels:
        design.append(("Labels, needed only in training", ", ".join(map(_code, spec.labels))))
    sections = [
        INTRODUCTION,
        "## Observations and actions\n",
        _table(("Key", "Shape of one time step", "Values"), keys),
        f"It sees {settings.n_obs_steps} steps, predicts {settings.horizon} and executes {settings.n_action_steps}. "
        f"An action is {spec.action_dim} numbers in the dataset's units."
        + (f" Run it at {spec.fps:g} Hz.\n" if spec.fps else "\n"),
        *_columns(spec),
        *_instructions(spec),
        "## Design\n",
        _table(("Part", "Settings"), design),
    ]
    if lines := [f"- {_text(label)}: {_text(_shown(value))}\n" for label, value in facts.items() if value is not None]:
        sections += ["## Data and training\n", "".join(lines)]
    return "\n".join(sections)


def _columns(spec: PolicySpec) -> list[str]:
    """Their names and ranges, and the aliases. `config.json` has any that are too many to list."""
    rows = []
    for key, columns in [*spec.columns.items(), ("action", spec.action_columns)]:
        if columns and len(columns.low) <= MAX_LISTED_COLUMNS:
            for name, low, high in zip(columns.names or count(), columns.low, columns.high, strict=False):
                rows.append((_code(key), _code(name), f"{number(low)} to {number(high)}"))
    aliases = [f"{_code(key)} is the dataset's {_code('+'.join(map(str, of)))}.\n" for key, of in spec.aliases.items()]
    return [*aliases, _table(("Key", "Column", "Range in training"), rows)] if rows else aliases


def _instructions(spec: PolicySpec) -> list[str]:
    known = [text for each in spec.metadata["observations"].values() for text in each.get("sentences", ())]
    return [_table(("Instructions that it knows",), [(_text(text),) for text in known])] if known else []


def _component(component: Mapping[str, object]) -> str:
    settings = [_code(f"{key}={_shown(value)}") for key, value in component.items() if key != "name"]
    return " ".join([f"**{_text(component['name'])}**", *settings])


def _listed(facts: Facts) -> str:
    return "; ".join(f"{_text(label)} {_text(_shown(value))}" for label, value in facts.items() if value is not None)


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "".join(f"{_row(*cells)}\n" for cells in (header, ("---",) * len(header), *rows))


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _shown(value: object) -> str:
    if isinstance(value, PurePath):
        return value.name
    if isinstance(value, Mapping):
        return f"({', '.join(f'{key}={_shown(item)}' for key, item in value.items())})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return "null" if value is None else without_folders(str(value))


def _code(value: object) -> str:
    return f"`{value}`" if re.fullmatch(r"[\w ./:=,+()\[\]-]+", str(value)) else _text(value)


def _text(value: object) -> str:
    """One line that Markdown shows as it is, with no markup, HTML, link or formula."""
    line = "".join(character if character.isprintable() else " " for character in str(value))
    return re.sub(r"[\\`*\[\]<>|&~$@#]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
